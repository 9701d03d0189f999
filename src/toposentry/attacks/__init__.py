"""Attacks, so that users can test their own set-up."""

from toposentry.attacks.folder import save_attacks
from toposentry.attacks.run import AttackedImage, attack

__all__ = ["AttackedImage", "attack", "save_attacks"]
