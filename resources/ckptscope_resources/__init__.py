"""Icons, palettes and the files that register ckptscope with a desktop."""

from pathlib import Path

FOLDER = Path(__file__).parent
APP_ICON = FOLDER / "desktop" / "ckptscope.svg"
