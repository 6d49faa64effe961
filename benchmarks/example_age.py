"""Figure 4 of Covington et al. 2016: an upload's true and predicted popularity, with and without example age.

python -m benchmarks.example_age docs/example-age.svg
"""

import sys

import numpy as np
from matplotlib.figure import Figure

from harness.example_age import HOURS, PAPER, UPLOAD_AT, error, predicted_shares, true_share


def main(path):
    figure = Figure(figsize=(7, 3.4), layout="constrained")
    axes, fine = figure.subplots(), np.linspace(0, HOURS, 600)
    axes.plot(fine - UPLOAD_AT, true_share(fine), color="black", linewidth=1, label="true")
    curves = {
        "with example age": predicted_shares(**PAPER),
        "without example age": predicted_shares(**PAPER, example_age=False),
        "default settings": predicted_shares(),
    }
    for name, shares in curves.items():
        axes.plot(np.arange(1, HOURS + 1) - UPLOAD_AT, shares, ".-", label=name)
        print(f"{name}: mean error {error(shares):.4f}")
    axes.set(xlabel="hours since upload", ylabel="share of all watches")
    axes.legend(frameon=False)
    figure.savefig(path, metadata={"Date": None})


if __name__ == "__main__":
    main(sys.argv[1])
