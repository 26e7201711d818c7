"""Train one small CNN twice, on torch's loader and on devloader's, and compare. Run it with `make demo`."""

import sys
import time
import warnings

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn import functional as F

import devloader

SIDE = 128
EPOCHS = 8
TRAINING_DIGITS = 1500  # of 1,797; the rest measure the accuracy


class Digits(torch.utils.data.Dataset):
    """scikit-learn's 8 x 8 handwritten digits, enlarged, and for training shifted and dimmed at random."""

    def __init__(self, training):
        digits = load_digits()
        part = slice(TRAINING_DIGITS) if training else slice(TRAINING_DIGITS, None)
        images = torch.tensor(digits.images[part] / 16, dtype=torch.float32).unsqueeze(1)
        self.images = F.pad(F.interpolate(images, SIDE, mode="bilinear"), (4, 4, 4, 4))
        self.labels = digits.target[part].tolist()
        self.training = training

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        top, left = torch.randint(9, (2,)).tolist() if self.training else (4, 4)
        brightness = 1 - 0.2 * torch.rand(()).item() if self.training else 1
        return self.images[index, :, top : top + SIDE, left : left + SIDE] * brightness, self.labels[index]


def train(loader_class, device):
    """Returns every step's loss, the accuracy, and the seconds for which the loop waited on the loader."""
    torch.manual_seed(0)
    model = nn.Sequential(
        *(nn.Conv2d(1, 16, 8, stride=8), nn.ReLU()),
        *(nn.Conv2d(16, 32, 4, stride=2), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(32 * 7 * 7, 10)),
    ).to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.003)
    loader = loader_class(Digits(training=True), batch_size=50, shuffle=True, num_workers=2, pin_memory=True)

    losses, waited = [], 0.0
    for _ in range(EPOCHS):
        asked = time.perf_counter()
        for images, labels in loader:
            waited += time.perf_counter() - asked
            loss = F.cross_entropy(model(images.to(device, non_blocking=True)), labels.to(device, non_blocking=True))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
            asked = time.perf_counter()
        waited += time.perf_counter() - asked

    images, labels = next(iter(loader_class(Digits(training=False), batch_size=1000)))
    accuracy = (model(images.to(device)).argmax(1).cpu() == labels).float().mean().item()
    return losses, accuracy, waited


def main():
    accelerator = devloader.detect()
    print(f"Device: {accelerator.device} ({accelerator.reason})")
    warnings.filterwarnings("ignore", "'pin_memory' argument")  # torch's loader, where there is no accelerator
    torch.backends.cudnn.deterministic = True  # or the losses would differ between any two runs
    torch.set_num_threads(1)  # leaves the other cores to the workers

    losses = []
    for name, loader_class in ("torch", torch.utils.data.DataLoader), ("devloader", devloader.DataLoader):
        run, accuracy, waited = train(loader_class, accelerator.device)
        print(f"{name:9}  accuracy {accuracy:.1%}, kept the loop waiting {waited:.2f} s")
        losses.append(run)

    for step, (theirs, ours) in enumerate(zip(*losses), 1):
        if theirs != ours:
            sys.exit(f"The losses differ at step {step}: {theirs!r} on torch's loader, {ours!r} on devloader's.")
    if len(losses[0]) != len(losses[1]):
        sys.exit(f"torch's loader gave {len(losses[0])} batches, and devloader's {len(losses[1])}.")
    print(f"All {len(losses[0])} losses were identical.")


if __name__ == "__main__":
    main()
