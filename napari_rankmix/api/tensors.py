"""Backbones and mixing on plain tensors, for use with a model of your own.

A bag is a float tensor of shape (m, d): m tiles with d features each, and no batch dimension.
"""

from napari_rankmix.learning.backbones.abmil import GatedABMIL
from napari_rankmix.learning.backbones.base import Backbone
from napari_rankmix.learning.backbones.dsmil import DSMIL
from napari_rankmix.learning.backbones.frmil import FRMIL
from napari_rankmix.learning.mixing import mix_bags
from napari_rankmix.learning.remix import prototypes, remix

__all__ = ["DSMIL", "FRMIL", "Backbone", "GatedABMIL", "mix_bags", "prototypes", "remix"]
