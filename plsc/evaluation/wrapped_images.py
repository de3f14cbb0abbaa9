"""The base of image sources that decode another source's files in their own way."""

from plsc.data import ImageSource


class WrappedImages(ImageSource):
    def __init__(self, inner: ImageSource) -> None:
        self._inner = inner

    def __len__(self) -> int:
        return len(self._inner)

    def describe(self, index: int) -> str:
        return self._inner.describe(index)

    def read(self, index: int) -> bytes:
        return self._inner.read(index)
