"""What the examples share: a quick mode for the tests, and a place for their figures."""

import argparse
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from PIL import Image


def parser(description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--quick", action="store_true", help="run at a small size")
    parser.add_argument("--out", type=Path, default=Path("output"), help="folder for the figure")
    return parser


def show_strip(ax: Axes, images: np.ndarray, label: str, top: float, cmap: str = "gray") -> None:
    """A row of images, side by side."""
    padded = np.pad(images, ((0, 0), (0, 0), (0, 1)), constant_values=np.nan)
    ax.imshow(np.hstack(padded), cmap=cmap, vmin=0, vmax=top)
    ax.set(xticks=[], yticks=[], frame_on=False)
    ax.set_ylabel(label, rotation=0, ha="right", va="center")


def save(figure: Figure, folder: Path, name: str) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f"{name}.png"
    figure.savefig(path, dpi=90, bbox_inches="tight")
    # A palette makes the file about a third of the size, and the manual keeps a copy of each.
    Image.open(path).convert("RGB").quantize(256, Image.Quantize.MAXCOVERAGE).save(
        path, optimize=True
    )
    print(f"Saved {path}")
