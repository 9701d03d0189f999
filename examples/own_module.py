"""Guard your own `nn.Module`: wrap it, fit, save, load and scan. It downloads nothing.

python examples/own_module.py
"""

import tempfile
from pathlib import Path

import torch
from torch import nn

import toposentry
from toposentry.demo.digits import digit_images

torch.manual_seed(0)
images, labels = digit_images()  # uint8, (1797, 1, 32, 32)
network = nn.Sequential(
    nn.Conv2d(1, 16, 5, stride=2),
    nn.ReLU(),
    nn.Conv2d(16, 32, 5, stride=2),
    nn.ReLU(),
    nn.Flatten(),
    nn.Linear(32 * 5 * 5, 10),
)
optimiser = torch.optim.Adam(network.parameters(), lr=3e-3)
for rows in torch.randint(1_000, (400, 32)):
    optimiser.zero_grad()
    nn.functional.cross_entropy(network((images[rows] / 255 - 0.3) / 0.3), labels[rows]).backward()
    optimiser.step()

# Give the size and normalisation that the network was trained with, and fit on images that it has not seen.
model = toposentry.wrap(network, size=32, mean=0.3, std=0.3)
fitted = toposentry.Sentry(model, second_model=None).fit(images[1_000:1_700])

with tempfile.TemporaryDirectory() as folder:
    fitted.save(path := Path(folder, "digits.sentry"))
    sentry = toposentry.Sentry.load(path, model=network)

attacked = [result.image for result in toposentry.attack(model, images[1_750:], eps=0.12) if result.success]
for title, batch in (("untouched", images[1_700:1_750]), ("attacked", attacked)):
    report = sentry.scan(batch)
    print(f"{title} batch: {report.verdict}, with {len(report.flagged())} of {len(report.images)} flagged")
