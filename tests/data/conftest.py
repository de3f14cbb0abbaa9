import pytest


@pytest.fixture
def cached_indexes(tmp_path, monkeypatch):
    """Cache the index of even the smallest set, and return the cache's folder."""
    monkeypatch.setenv("PLSC_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr("plsc.data.index_cache.MIN_CACHED_BYTES", 0)
    return tmp_path / "cache"
