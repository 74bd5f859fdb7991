"""Reading image files as a viewer shows them."""

from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from layerscope.data.corpus import Corpus, Item
from layerscope.data.folders import list_images, splits
from layerscope.errors import InputError

MAX_PIXELS = 250_000_000
Image.MAX_IMAGE_PIXELS = None  # `read_image` checks MAX_PIXELS, before it decodes


def folder_corpus(root: Path) -> Corpus:
    listing = list_images(root)
    if listing.ignored:
        print(f"{root}: ignored {listing.ignored} hidden or non-image entries.")
    rows = {name: i for i, name in enumerate(listing.names)}
    train, validation = (
        [
            Item(name, label, partial(read_image, root / name), rows[name])
            for name, label in split.items()
        ]
        for split in splits(root, listing.names)
    )
    return Corpus("image", train, validation)


def read_image(path: Path) -> Image.Image:
    try:
        with Image.open(path) as image:
            if image.width * image.height > MAX_PIXELS:
                raise ValueError(f"it has more than {MAX_PIXELS:,} pixels")
            return as_shown(image)
    except (OSError, ValueError, SyntaxError) as error:
        raise InputError(f"{path} cannot be read as an image: {str(error).rstrip('.')}.") from None


def as_shown(image: Image.Image) -> Image.Image:
    """Rotated upright, as 8-bit RGB, with white behind its transparent parts."""
    if image.mode == "F" or (image.mode == "I" and image.format == "TIFF"):
        raise InputError(
            "it has 32-bit pixels, so its value range is unknown. Convert it to 8 or 16 bits"
        )
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I"):  # Pillow's own conversion clips 16 bits to white
        image = Image.fromarray((np.asarray(image) / 257).round().clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")
