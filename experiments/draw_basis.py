"""Draw the transform's matrix in its three orders, in O'Connor's blue and green."""

from typing import get_args

from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from measure import PICTURES

from ffbjax import hadamard_matrix
from ffbjax.ops.orders import Order


def main() -> None:
    figure = Figure(figsize=(8.4, 3), layout="constrained")
    for axes, order in zip(figure.subplots(1, 3), get_args(Order), strict=True):
        matrix = hadamard_matrix(64, order=order)
        axes.imshow(matrix, cmap=ListedColormap(["lime", "blue"]), interpolation="nearest")
        axes.set(title=order, xticks=[], yticks=[])
    figure.savefig(PICTURES / "basis.png", dpi=100)


if __name__ == "__main__":
    main()
