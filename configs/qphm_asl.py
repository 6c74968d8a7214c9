"""QPHM-18 on the ASL Alphabet, a folder for each class. The paper reports 100%.

The paper names neither the depth nor the stem. It leaves class B out, which
--config.data.exclude_classes="()" undoes.

    python train.py --config=configs/qphm_asl.py --config.data.source=FOLDER
"""

from ml_collections import ConfigDict

from hyperjax import recipes


def get_config() -> ConfigDict:
    config = recipes.resnet_paper("qphm18", "asl_alphabet_train")
    config.model.stem = "imagenet"
    config.data.update(exclude_classes=("B",), flip=0.3, rotation=30.0)
    config.data.update(mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225))
    return config
