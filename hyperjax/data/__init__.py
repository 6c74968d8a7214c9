"""Images or series, and labels, from any source, as batches of one shape.

A reader in `sources` gives `images.Images` with their labels. `dataset` splits and checks them.
`loader` then takes each through `images` (decode), `scale` (to bytes) and `preprocessing` (resize).
"""

# ruff: noqa: F401
from hyperjax.data import affnist
from hyperjax.data.augmentation import augment
from hyperjax.data.dataset import Dataset, open_dataset, open_evaluation, open_undivided
from hyperjax.data.examples import TEST, VALIDATION, are_named_as_splits
from hyperjax.data.files import digest, find_images, first_line, user_path
from hyperjax.data.inputs import Input, find_inputs, read_images
from hyperjax.data.loader import Split, epoch_order, host_memory
from hyperjax.data.options import DESCRIBING_KEYS, MAX_SIDE, Options, with_own_statistics
from hyperjax.data.preprocessing import Preprocessing, as_picture
from hyperjax.data.sources import SourceLike, tfds
from hyperjax.data.splitting import Seen, is_seen, merged

# The other names above are for the rest of the package, and are not public.
__all__ = [
    "Dataset",
    "Options",
    "Preprocessing",
    "Split",
    "augment",
    "epoch_order",
    "find_images",
    "open_dataset",
    "open_evaluation",
    "read_images",
]
