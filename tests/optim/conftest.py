from tests.sparse.conftest import small_tables_are_sparse  # noqa: F401
