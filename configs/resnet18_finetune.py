"""timm's ResNet-18, pretrained on ImageNet, fine-tuned on a folder of your own photographs.

    python train.py --config=configs/resnet18_finetune.py --config.data.source=FOLDER

--config.freeze="stem,stage*" trains only a new head. See docs/weights.md.
"""

from ml_collections import ConfigDict

from hyperjax import recipes


def get_config() -> ConfigDict:
    config = recipes.base("resnet18", "photos")
    config.model.stem = "imagenet"
    config.init_from = "hf:timm/resnet18.a1_in1k"
    config.epochs = 5
    config.batch_size = 32
    config.optimiser.update(name="sgd", learning_rate=0.03, momentum=0.9, weight_decay=1e-4)
    config.schedule.warmup_fraction = 0.1
    config.default_preprocessing = "imagenet"  # For a bare weights file, which records none.
    config.data.flip = 0.5
    return config
