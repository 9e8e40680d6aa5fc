"""The registry of backbones: networks from a bag to slide logits.

To add one, subclass `Backbone` in a module of this package and register it here. Its name also goes in
`domain.recipes.BackboneName`, which must not import torch; a test keeps the two equal.
"""

from napari_rankmix.learning.backbones import abmil, base, dsmil, frmil

BACKBONES: dict[str, type[base.Backbone]] = {
    "dsmil": dsmil.DSMIL,
    "frmil": frmil.FRMIL,
    "abmil": abmil.GatedABMIL,
}
