"""Train with a topological loss, which makes a batch's embeddings cluster as tightly as the classes do.

python examples/training_loss.py
"""

import torch
from torch import nn
from torch.nn.functional import cross_entropy, normalize

from toposentry.demo.digits import digit_images
from toposentry.topology import total_persistence_loss

images, labels = digit_images()
inputs = images.flatten(1) / 255

for weight in (0.0, 0.02):
    torch.manual_seed(0)
    encoder = nn.Sequential(nn.Linear(1_024, 128), nn.ReLU(), nn.Linear(128, 32))
    classes = normalize(torch.randn(10, 32))  # In an image-text model, these are the prompts' embeddings.
    optimiser = torch.optim.Adam(encoder.parameters())
    for rows in torch.randint(1_500, (300, 128)):
        embeddings = normalize(encoder(inputs[rows]))
        loss = cross_entropy(20 * embeddings @ classes.T, labels[rows])
        optimiser.zero_grad()
        (loss + weight * total_persistence_loss(embeddings, classes)).backward()
        optimiser.step()

    unseen = normalize(encoder(inputs[1_500:])).detach()
    accuracy = ((unseen @ classes.T).argmax(dim=1) == labels[1_500:]).float().mean()
    print(f"weight {weight}: accuracy {accuracy:.0%}, TP loss {total_persistence_loss(unseen, classes):.1f}")
