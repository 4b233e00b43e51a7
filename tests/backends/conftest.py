from tests.sparse.conftest import quick_compiles

__all__ = ["quick_compiles"]
