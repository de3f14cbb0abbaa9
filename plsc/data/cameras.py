"""Which camera took an image, as re-identification sets say it."""

import re
import zlib

HEADINGS = ("camera", "cam", "camid", "cam_id", "camera_id")
JUNK = "-1"  # The identity of an image that counts neither for nor against a probe.
# Market-1501's file names, which other sets have adopted: identity, camera, and more.
MARKET_NAME = re.compile(r"(-1|\d+)_c(\d+)[s_]", re.IGNORECASE)

_NUMBERED = re.compile(r"(?:c(?:am(?:era)?)?[ _-]?)?(\d{1,9})(?:\.0*|s\d+)?", re.IGNORECASE)


def camera_number(text: str) -> int:
    """The same for `3`, `c03`, `cam3` and `c3s1`. Any other name gets a number of its own."""
    numbered = _NUMBERED.fullmatch(text)
    return int(numbered[1]) if numbered else 2**32 + zlib.crc32(text.encode())
