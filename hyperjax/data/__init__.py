"""Images or series, and labels, from any source, as batches of one shape."""

from hyperjax.data.augmentation import augment
from hyperjax.data.dataset import Dataset, open_dataset, open_evaluation
from hyperjax.data.dataset import open_undivided as open_undivided
from hyperjax.data.display import as_picture as as_picture
from hyperjax.data.examples import TEST as TEST
from hyperjax.data.examples import VALIDATION as VALIDATION
from hyperjax.data.examples import digest as digest
from hyperjax.data.files import find_images
from hyperjax.data.files import user_path as user_path
from hyperjax.data.guesses.statistics import with_own_statistics as with_own_statistics
from hyperjax.data.inputs import Input as Input
from hyperjax.data.inputs import find_inputs as find_inputs
from hyperjax.data.inputs import read_images
from hyperjax.data.memory import host_memory as host_memory
from hyperjax.data.messages import first_line as first_line
from hyperjax.data.options import DESCRIBING_KEYS as DESCRIBING_KEYS
from hyperjax.data.options import MAX_SIDE as MAX_SIDE
from hyperjax.data.options import Options
from hyperjax.data.options import RunOptions as RunOptions
from hyperjax.data.preprocessing import Preprocessing
from hyperjax.data.sampling import epoch_order
from hyperjax.data.seen import Seen as Seen
from hyperjax.data.seen import is_seen as is_seen
from hyperjax.data.seen import merged as merged
from hyperjax.data.sources import SourceLike as SourceLike
from hyperjax.data.sources import tfds as tfds
from hyperjax.data.split import Split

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
