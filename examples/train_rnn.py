"""Train an LSTM with a linear head to add up the two marked numbers in a sequence."""

import numpy as np
from numpy.typing import NDArray

import rowband as rb

HIDDEN, BATCH, MOST_STEPS, UPDATES, RATE = 32, 64, 20, 600, 0.01
random = np.random.default_rng(0)


def make_batch() -> tuple[NDArray[np.float32], NDArray[np.int64], NDArray[np.float32]]:
    """Steps of (number, mark), each sequence's length, and its sum."""
    lengths = random.integers(4, MOST_STEPS + 1, BATCH)
    x = np.zeros((MOST_STEPS, BATCH, 2), np.float32)
    x[..., 0] = random.uniform(-1, 1, (MOST_STEPS, BATCH))
    for marked in (random.integers(0, lengths // 2), random.integers(lengths // 2, lengths)):
        x[marked, np.arange(BATCH), 1] = 1
    return x, lengths, x.prod(axis=2).sum(axis=0)


def main() -> None:
    shapes = {
        "lstm.weight_ih_l0": (4 * HIDDEN, 2),
        "lstm.weight_hh_l0": (4 * HIDDEN, HIDDEN),
        "lstm.bias_ih_l0": 4 * HIDDEN,
        "lstm.bias_hh_l0": 4 * HIDDEN,
        "head": HIDDEN,
    }
    weights = {key: random.uniform(-0.2, 0.2, shape) for key, shape in shapes.items()}
    mean, square = dict.fromkeys(weights, 0.0), dict.fromkeys(weights, 0.0)
    lstm = rb.LSTM.from_state_dict(weights, prefix="lstm.")

    for update in range(UPDATES + 1):
        x, lengths, sums = make_batch()
        _, (h, _), reserve = lstm.forward_training(x, lengths=lengths)
        errors = h[0] @ weights["head"] - sums
        if update % 100 == 0:
            print(f"update {update:3}  loss {np.mean(errors**2):.4f}")

        slopes = 2 * errors / BATCH
        dh = np.outer(slopes, weights["head"])[None]
        _, _, gradients = lstm.backward(reserve, None, (dh, None))
        gradients["head"] = slopes @ h[0]
        for key, gradient in gradients.items():  # Adam, without its bias correction
            mean[key] = 0.9 * mean[key] + 0.1 * gradient
            square[key] = 0.99 * square[key] + 0.01 * gradient**2
            weights[key] -= RATE * mean[key] / (np.sqrt(square[key]) + 1e-8)
        lstm.load_state_dict(weights)


if __name__ == "__main__":
    main()
