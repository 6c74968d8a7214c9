"""ResNets, a U-Net, capsule networks, and a plain CNN to compare them with."""

from hyperjax.models.capsule_net import CapsuleNet, CapsuleOutput
from hyperjax.models.catalogue import create, names
from hyperjax.models.conv_net import ConvNet
from hyperjax.models.resnet import ResNet
from hyperjax.models.unet import UNet

__all__ = ["CapsuleNet", "CapsuleOutput", "ConvNet", "ResNet", "UNet", "create", "names"]
