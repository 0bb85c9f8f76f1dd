"""The largest input that is read. docs/data.md states each."""

from loraworks.system.sizes import GIB, MIB

ROW_BYTES = 16 * MIB
NESTING = 64
MESSAGES = 2_000
SENTENCE_WORDS = 100_000
COLUMNS = 16_384
FILES = 10_000
PICTURE_FILES = 200_000  # beside the tables that name them
PICTURES_IN_ROW = 64
PICTURE_SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".webp")
UNPACKED_BYTES = 50 * GIB
ARCHIVE_DEPTH = 2
# Text packs about 5 to 1, and rows that repeat a long prompt about 50 to 1. Judging by the ratio
# refuses a bomb in a second, where counting up to UNPACKED_BYTES would take minutes.
PACKING_RATIO = 200
PACKING_RATIO_ABOVE_BYTES = 256 * MIB
IMAGE_BYTES = 256 * MIB
PIXELS = 150_000_000
CAPTION_CHARS = 20_000
