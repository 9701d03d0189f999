"""Runs torch-topological, alibi-detect and OpenVINO for `peers.py`, in an environment with Python 3.12.

Each request on standard input is a pickled function name with its arguments. The reply holds the answer, and
the seconds and megabytes that it took. Arrays travel as tensors, which both environments pickle alike.
"""

import pickle
import sys
from contextlib import redirect_stdout
from functools import cache

import openvino
import torch
from alibi_detect.cd.pytorch.mmd import MMDDriftTorch
from torch_topological.nn import SummaryStatisticLoss, VietorisRipsComplex

from timing import with_memory


def loss_and_gradient(x: torch.Tensor, y: torch.Tensor, max_dim: int) -> tuple[torch.Tensor, torch.Tensor]:
    """The total persistence loss, and its gradient in `x`."""
    x = x.detach().requires_grad_()
    # With n_threads above its default of 1, the peer's bars in degree 1 differ from Ripser's.
    rips, gap = VietorisRipsComplex(dim=max_dim), SummaryStatisticLoss(p=1)
    loss = sum(gap([first], [second]) for first, second in zip(rips(x), rips(y), strict=True))
    return loss.detach(), torch.autograd.grad(loss, x)[0]


def mmd_statistic(x: torch.Tensor, y: torch.Tensor, permutations: int, bandwidth: float | None) -> float:
    """Runs the whole permutation test. Without a `bandwidth`, the peer uses its own median rule."""
    sigma = None if bandwidth is None else torch.tensor([bandwidth], dtype=torch.float64).numpy()
    test = MMDDriftTorch(x.numpy(), device="cpu", sigma=sigma, n_permutations=permutations)
    return float(test.score(y.numpy())[1])


@cache
def _compiled(path: str) -> openvino.CompiledModel:
    return openvino.Core().compile_model(path, "CPU", {"INFERENCE_NUM_THREADS": torch.get_num_threads()})


def run_openvino(path: str, inputs: torch.Tensor) -> torch.Tensor:
    """The output of an ONNX file. OpenVINO chooses bfloat16 by itself where the processor has it."""
    return torch.cat([torch.tensor(_compiled(path)(part.numpy())[0]) for part in inputs.split(16)])


def torch_version() -> str:
    return str(torch.__version__)


def reply(name: str, arguments: tuple) -> tuple[object, float, float]:
    answers = []
    with redirect_stdout(sys.stderr):
        taken, megabytes = with_memory(lambda: answers.append(globals()[name](*arguments)))
    return answers[0], taken, megabytes


if __name__ == "__main__":
    while sys.stdin.buffer.peek(1):
        pickle.dump(reply(*pickle.load(sys.stdin.buffer)), sys.stdout.buffer)
        sys.stdout.buffer.flush()
