"""Adversarial attacks, with which users can test their own model and sentry."""

from toposentry.attacks.folder import save_attacks
from toposentry.attacks.run import AttackedImage, attack

__all__ = ["AttackedImage", "attack", "save_attacks"]
