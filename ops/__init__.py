"""Operations that work in any JAX program."""
