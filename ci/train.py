"""Trains one of the suite's models on random images. It is an ordinary script, with no seed: `train.py resnet50`."""

import argparse

import torch
from torch.utils.data import DataLoader, Dataset
from torchvision import models

import devloader

CLASSES = 19
SIDE = 64
BATCH = 4


def vit_b_16():
    model = models.vit_b_16(num_classes=CLASSES, image_size=SIDE)
    # torchvision starts the head at zero, which would make every gradient behind it zero too.
    torch.nn.init.normal_(model.heads.head.weight, std=0.02)
    return model


def segmenter(architecture):
    import segmentation_models_pytorch as smp

    return getattr(smp, architecture)("resnet50", encoder_weights=None, classes=CLASSES)


CLASSIFIERS = {
    "convnext_small": lambda: models.convnext_small(num_classes=CLASSES),
    "efficientnet_b2": lambda: models.efficientnet_b2(num_classes=CLASSES),
    "mobilenet_v2": lambda: models.mobilenet_v2(num_classes=CLASSES),
    "mobilenet_v3_large": lambda: models.mobilenet_v3_large(num_classes=CLASSES),
    "resnet50": lambda: models.resnet50(num_classes=CLASSES),
    "vit_b_16": vit_b_16,
}
SEGMENTERS = {
    "deeplabv3": lambda: segmenter("DeepLabV3"),
    "deeplabv3plus": lambda: segmenter("DeepLabV3Plus"),
    "unet": lambda: segmenter("Unet"),
}
MODELS = {**CLASSIFIERS, **SEGMENTERS}


class RandomImages(Dataset):
    def __init__(self, label_shape):
        self.label_shape = label_shape

    def __len__(self):
        return 4 * BATCH

    def __getitem__(self, index):
        return torch.randn(3, SIDE, SIDE), torch.randint(CLASSES, self.label_shape)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("--adamw", action="store_true", help="in place of SGD with momentum")
    args = parser.parse_args()

    device = devloader.detect().device
    model = MODELS[args.model]().to(device)
    if args.adamw:
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, weight_decay=0.05)
    else:
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9, weight_decay=1e-4)
    dataset = RandomImages((SIDE, SIDE) if args.model in SEGMENTERS else ())
    for images, labels in DataLoader(dataset, BATCH, shuffle=True, num_workers=2, pin_memory=True):
        images, labels = images.to(device, non_blocking=True), labels.to(device, non_blocking=True)
        loss = torch.nn.functional.cross_entropy(model(images), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        print(f"loss {loss.item():.4f}")


if __name__ == "__main__":
    main()
