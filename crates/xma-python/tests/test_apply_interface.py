"""What `xma_rs.transformers.apply` keeps, says and refuses."""

import copy
import inspect
import pickle

import pytest
import torch
from calls import OurOps
from tiny_models import MAIN, VOCABULARY, applied, assert_same, plain, step, tokens, transformers

import xma_rs


def runs_ours(model):
    with OurOps() as ours:
        model(tokens(1, 5))
    return bool(ours.calls)


@pytest.mark.parametrize("name", MAIN)
def test_the_model_saves_as_before_and_others_are_untouched(name, tmp_path):
    model = plain(name)
    sibling, parameters = type(model)(model.config), dict(model.named_parameters())
    model.save_pretrained(tmp_path / "before")
    signature = inspect.signature(model.forward)
    assert xma_rs.transformers.apply(model, verbose=False) is model
    model.save_pretrained(tmp_path / "after")
    for file in (tmp_path / "before").iterdir():
        assert file.read_bytes() == (tmp_path / "after" / file.name).read_bytes()
    assert all(weight is parameters[key] for key, weight in model.named_parameters())
    assert inspect.signature(model.forward) == signature
    assert runs_ours(model) and not runs_ours(sibling) and not runs_ours(plain(name))


@pytest.mark.parametrize("again", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model)), applied])
def test_a_copy_runs_our_kernels_on_its_own_weights(again):
    theirs, ids = plain("qwen3_5"), tokens(2, 7)
    first = applied(theirs)
    second = again(first)
    torch.nn.init.zeros_(first.lm_head.weight)
    assert runs_ours(second)
    assert_same(step(second, input_ids=ids, labels=ids), step(theirs, input_ids=ids, labels=ids))


def test_it_says_what_it_replaced_and_left(capsys):
    model = plain("kimi_linear", n_group=2)
    xma_rs.transformers.apply(model, fused_loss=False)
    replaced, left = capsys.readouterr().err.split("and left")
    assert "1 × KimiLinearDeltaAttention: convolution and gated delta rule" in replaced
    assert "KimiLinearTopkRouter (it chooses among groups first)" in left and "Embedding" in left
    assert "KimiLinearForCausalLM (not asked for)" in left


def test_logits_are_there_unless_it_trains_by_the_fused_loss():
    theirs, ids = plain("llama"), tokens(2, 7)
    ours, expected = applied(theirs), theirs(ids, labels=ids, output_hidden_states=True)
    found = ours(ids, labels=ids, output_hidden_states=True)
    assert found.logits is None
    assert_same(dict(enumerate(found.hidden_states)), dict(enumerate(expected.hidden_states)))
    results = [ours(ids).logits, ours(ids, labels=ids, return_dict=False)[1]]
    results += [applied(theirs, fused_loss=False)(ids, labels=ids).logits, ours.eval()(ids, labels=ids).logits]
    assert_same(dict(enumerate(results)), dict.fromkeys(range(4), expected.logits))


def test_a_loss_of_the_users_own_is_kept():
    ours, ids = applied(plain("llama")), tokens(2, 7)
    ours.loss_function = lambda logits, **_: logits.sum()
    outputs = ours(ids, labels=ids)
    assert outputs.loss == outputs.logits.sum()


@pytest.mark.parametrize("path", ["mlp.up_proj", "mlp.act_fn", "post_attention_layernorm", "self_attn.k_proj"])
def test_a_hook_on_a_part_of_a_fused_op_still_acts(path):
    theirs, ids = plain("llama"), tokens(2, 7)
    ours = applied(theirs)
    for model in ours, theirs:
        model.model.layers[1].get_submodule(path).register_forward_hook(lambda module, inputs, y: 2 * y)
        model.lm_head.register_forward_hook(lambda module, inputs, y: y / 2)
    assert_same(step(ours, input_ids=ids, labels=ids), step(theirs, input_ids=ids, labels=ids))


@pytest.mark.parametrize("name", ["llama", "gpt_oss"])
@pytest.mark.parametrize("kind", ["dense", "bidirectional"])
def test_masks_that_our_kernel_lacks_are_honoured(name, kind):
    theirs, ids = plain(name, output_router_logits=False), tokens(2, 7)
    hidden = torch.rand(2, 1, 7, 7) + torch.eye(7) < 0.5
    more = dict(attention_mask=hidden * -1e30) if kind == "dense" else dict(is_causal=False)
    assert_same(
        step(applied(theirs), input_ids=ids, labels=ids, **more), step(theirs, input_ids=ids, labels=ids, **more)
    )


def test_an_image_sees_itself_whole():
    theirs, ids = plain("gemma3 with vision"), tokens(1, 12)
    ids[0, 3:7] = VOCABULARY - 1
    batch = dict(input_ids=ids, labels=ids, token_type_ids=(ids == VOCABULARY - 1).long())
    batch["pixel_values"] = torch.randn(1, 3, 8, 8)
    found, expected = step(applied(theirs), **batch), step(theirs, **batch)
    # A bias on the keys has a gradient of 0, but for rounding.
    assert_same(*({key: value for key, value in one.items() if "k_proj.bias" not in key} for one in (found, expected)))


def test_an_image_has_positions_of_three_axes():
    theirs, ids = plain("qwen3_5 with vision", image_token_id=95, vision_start_token_id=94), tokens(1, 10).clamp(max=90)
    ids[0, 2:7] = torch.tensor([94, 95, 95, 95, 95])
    batch = dict(input_ids=ids, labels=ids, mm_token_type_ids=(ids == 95).long(), pixel_values=torch.randn(16, 24))
    batch["image_grid_thw"] = torch.tensor([[1, 4, 4]])
    assert_same(step(applied(theirs), **batch), step(theirs, **batch))


def test_a_classifier():
    theirs = transformers.LlamaForSequenceClassification(plain("llama").config)
    batch = dict(input_ids=tokens(2, 6), labels=torch.tensor([0, 1]))
    assert_same(step(applied(theirs), **batch), step(theirs, **batch))


@pytest.mark.parametrize("name", ["mistral", "qwen3_5"])
def test_speculation_rolls_the_cache_back(name):
    theirs, ids = plain(name).eval(), tokens(1, 4).repeat(1, 3)
    options = dict(max_new_tokens=8, do_sample=False)
    if name == "qwen3_5" and transformers.__version__.startswith("5.17."):
        pytest.skip("this version cannot roll a recurrent layer back")
    assert torch.equal(
        applied(theirs).generate(ids, prompt_lookup_num_tokens=3, **options), theirs.generate(ids, **options)
    )


def test_attention_can_be_given_back():
    theirs, ids, mask = plain("qwen3_5"), tokens(2, 7), torch.tensor([[1] * 7, [0, 0] + [1] * 5])
    ours = applied(theirs)
    for model in ours, theirs:
        model.set_attn_implementation("eager")
    found, expected = (model(ids, mask, output_attentions=True).attentions for model in (ours, theirs))
    assert expected
    assert_same(dict(enumerate(found)), dict(enumerate(expected)))


def test_a_prompt_may_come_in_pieces():
    theirs, ids = plain("qwen3_5").eval(), tokens(2, 12)
    ours, cache = applied(theirs), transformers.DynamicCache(config=theirs.config)
    pieces = [ours(piece, past_key_values=cache, use_cache=True).logits for piece in ids.split([2, 7, 3], 1)]
    assert_same({"logits": torch.cat(pieces, 1)}, {"logits": theirs(ids).logits})


def test_refusals():
    apply = xma_rs.transformers.apply
    with pytest.raises(TypeError, match="expected a PreTrainedModel"):
        apply(torch.nn.Linear(2, 2))
    with pytest.raises(ValueError, match=r"GPT2Model; expected transformers' own llama, mistral"):
        apply(transformers.GPT2Model(transformers.GPT2Config(n_layer=1, n_embd=8, n_head=1, vocab_size=8)))

    model = plain("qwen3_5")
    mixer = model.model.layers[0].linear_attn
    forward = mixer.forward
    mixer.forward = lambda *args, **kwargs: forward(*args, **kwargs)
    with pytest.raises(ValueError, match=r"`model.layers.0.linear_attn` cannot be replaced: another library"):
        apply(model)
    assert not runs_ours(model)

    ours, ids = applied(plain("llama")), tokens(1, 4)
    with pytest.raises(ValueError, match=r"`attention_mask` has shape \[1, 3\]"):
        ours(ids, torch.ones(1, 3))
    with pytest.raises(ValueError, match="packed and `attention_mask` has padding"):
        ours(ids, torch.tensor([[1, 1, 1, 0]]), cu_seq_lens_q=torch.tensor([0, 2, 4]))
    with pytest.raises(ValueError, match="packed and has a cache"):
        ours(ids, past_key_values=transformers.DynamicCache(), cu_seq_lens_q=torch.tensor([0, 2, 4]))


class WrongNorm(torch.nn.Module):
    def forward(self, hidden_states):
        return 2 * hidden_states


class LocalRepository:
    def load(self):
        return WrongNorm


def test_the_hubs_kernels_give_way_in_every_mode():
    kernels = pytest.importorskip("kernels")
    theirs, model, ids = plain("llama"), plain("llama"), tokens(2, 9)
    with kernels.use_kernel_mapping({"RMSNorm": {"cpu": LocalRepository()}}):
        model.use_kernels = True
        assert not torch.allclose(model(ids).logits, theirs(ids).logits)
        xma_rs.transformers.apply(model, verbose=False)
        assert "LlamaRMSNorm: rmsnorm" in xma_rs.transformers.summary(model)
        for is_training in False, True:
            torch.testing.assert_close(model.train(is_training)(ids).logits, theirs(ids).logits)


def test_a_hook_on_all_modules_sees_each_projection():
    model, ids, called = applied(plain("llama", "cpu")), tokens(2, 9), set()
    with torch.nn.modules.module.register_module_forward_hook(lambda module, *_: called.add(module)):
        model(input_ids=ids, labels=ids)
    assert called >= {module for module in model.modules() if isinstance(module, torch.nn.Linear)}


@pytest.mark.parametrize("way", ["in place", "autocast in backward alone", "fp8 weights under autocast"])
def test_projections_of_one_input_act_as_their_layers_do(way):
    from xma_rs.transformers._projections import project

    x, layers = torch.randn(2, 5, 16, requires_grad=True), [torch.nn.Linear(16, width) for width in (8, 4, 4)]
    for layer in layers if "fp8" in way else ():
        layer.weight = torch.nn.Parameter(layer.weight.to(torch.float8_e4m3fn), requires_grad=False)

    def gradient(run):
        with torch.autocast("cpu", enabled="fp8" in way):
            loss = sum(y.mul_(2).float().square().sum() for y in run())
        with torch.autocast("cpu", enabled="backward" in way):
            return torch.autograd.grad(loss, x)[0]

    ours, theirs = gradient(lambda: project(x, *layers)), gradient(lambda: [layer(x) for layer in layers])
    assert (ours - theirs).norm() <= (2e-5 if way == "in place" else 2e-2) * theirs.norm()
