"""SGD's momentum, when it starts late or is restored, beside `torch.optim.SGD`'s."""

import copy
import io

import pytest
import torch
from calls import assert_near

from xma_rs.optimizers import SGD, SGDParamsGroup

SETTINGS = dict(lr=0.1, momentum=0.9, dampening=0.5, weight_decay=0.0, nesterov=False, maximize=False)


class Pair:
    """The same weights under our optimizer and PyTorch's, in two groups."""

    def __init__(self, device, **changes):
        self.weights = {name: torch.randn(3, 5, device=device) for name in "abc"}
        self.copies = copy.deepcopy(self.weights)
        self.renew(**changes)

    def renew(self, lazy=False, **changes):
        groups, settings = ("ab", "c"), SETTINGS | changes
        self.ours = SGD([SGDParamsGroup({n: self.weights[n] for n in g}, **settings, _lazy_init=lazy) for g in groups])
        self.theirs = torch.optim.SGD([{"params": [self.copies[n] for n in g]} for g in groups], **settings)

    def step(self, names, scale=1.0):
        for name, weight in self.weights.items():
            weight.grad = torch.randn_like(weight) * scale if name in names else None
            self.copies[name].grad = copy.deepcopy(weight.grad)
        self.ours.step()
        self.theirs.step()
        assert_near(list(self.weights.values()), list(self.copies.values()), torch.float32)


def through_a_file(state):
    file = io.BytesIO()
    torch.save(state, file)
    return torch.load(io.BytesIO(file.getvalue()), "cpu")


@pytest.mark.parametrize("lazy", [False, True])
@pytest.mark.parametrize("dampening", [0.0, 0.5])
def test_a_first_gradient_may_come_late(lazy, dampening, device):
    pair = Pair(device, lazy=lazy, dampening=dampening)
    for names in "", "a", "ab", "c", "abc":
        pair.step(names)


def test_momentum_may_be_switched_on_later(device):
    pair = Pair(device, momentum=0.0)
    pair.step("abc")
    pair.ours.param_groups[0].momentum = pair.theirs.param_groups[0]["momentum"] = 0.9
    pair.step("abc")
    pair.step("abc")


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize("dampening", [0.0, 0.5])
def test_momentum_that_is_put_in_a_buffer_is_kept(in_place, dampening, device):
    pair, momentum = Pair(device, dampening=dampening), torch.randn(3, 5, device=device)
    buffers = pair.ours.param_groups[0].momentum_buffers
    buffers["a"] = buffers["a"].copy_(momentum) if in_place else momentum.clone()
    pair.theirs.state[pair.copies["a"]]["momentum_buffer"] = momentum
    pair.step("abc")


@pytest.mark.parametrize("lazy", [False, True])
@pytest.mark.parametrize("source", ["ours", "theirs"])
def test_either_optimizer_resumes_from_eithers_state(lazy, source, device):
    pair = Pair(device)
    pair.step("c", scale=0.0)
    pair.step("a")
    saved = through_a_file(getattr(pair, source).state_dict())
    assert set(saved["state"]) == {0, 2}
    pair.renew(lazy, lr=0.5, momentum=0.1)
    pair.step("b")
    pair.ours.load_state_dict(saved)
    pair.theirs.load_state_dict(saved)
    pair.step("abc")
    pair.step("abc")
    assert pair.ours.param_groups[0].step == (4 if source == "ours" else 2)


def test_names_match_in_any_order_and_a_misfit_changes_nothing():
    pair = Pair("cpu")
    pair.step("abc")
    saved, group = through_a_file(pair.ours.state_dict()), pair.ours.param_groups[0]
    group.params = dict(reversed(group.params.items()))
    pair.ours.load_state_dict(saved)
    first, second = saved["param_groups"]
    first = first | {"lr": 9.0}
    for changes, message in [
        ({"param_groups": [first]}, "1 groups"),
        ({"param_groups": [first, first]}, "a group of 2 parameters"),
        ({"param_groups": [first, second | {"param_names": ["d"]}]}, r"parameters \['c', 'd'\]"),
        ({"param_groups": [first, {"params": [2], "lr": 0.1}]}, "a group without"),
        ({"state": {2: {"momentum_buffer": torch.ones(5)}}}, r"shape \[5\] for 'c'"),
    ]:
        with pytest.raises(ValueError, match=message):
            pair.ours.load_state_dict(saved | changes)
    pair.step("abc")
