"""The layers keep packed sequences apart, however transformers marks them."""

import pytest
import torch

from support.graphs import compiled_if

pytestmark = pytest.mark.kernels_ci

BOUNDARIES = {"seq_idx": [[0, 0, 1, 1, 1]], "cu_seqlens": [0, 2, 5], "cu_seq_lens_q": [0, 2, 5]}


@pytest.fixture
def convolve(kernel, device):
    layer = kernel.layers.causal_conv1d_fn()

    def convolve(x, is_compiled=False, **keywords):
        for name, value in keywords.items():
            if isinstance(value, list):
                keywords[name] = torch.tensor(value, device=device)
        x, weight = (torch.tensor(each, device=device).float() for each in (x, [[100, 10, 1]]))
        run = compiled_if(is_compiled, layer, backend="eager")
        return run(x.view(-1, 1, x.shape[-1]), weight, **keywords).flatten().tolist()

    return convolve


@pytest.mark.parametrize("name", BOUNDARIES)
def test_boundaries(convolve, name):
    keywords = dict.fromkeys(BOUNDARIES) | {name: BOUNDARIES[name], "use_cache": False}
    assert convolve([1, 2, 3, 4, 5], **keywords) == [1, 12, 3, 34, 345]


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
def test_inputs_from_a_cache_join_the_first_sequence(convolve, compiled):
    out = convolve([7, 8, 9, 1, 2, 3, 4, 5], compiled, seq_idx=BOUNDARIES["seq_idx"])
    assert out[3:] == [891, 912, 3, 34, 345]


def test_no_boundaries_and_a_dilation(convolve):
    keywords = dict.fromkeys([*BOUNDARIES, "initial_states"])
    assert convolve([1, 2, 3, 4, 5], dilation=2, **keywords) == [1, 2, 13, 24, 135]


@pytest.mark.parametrize("name", ["cu_seqlens", "cu_seq_lens_q"])
def test_offsets_count_through_the_rows(convolve, name):
    assert convolve([[1, 2, 3], [4, 5, 6]], **{name: [0, 2, 3, 6]}) == [1, 12, 3, 4, 45, 456]


@pytest.mark.parametrize("rows", [1, 2])
def test_offsets_that_may_skip_the_padding_must_have_one_sample_a_row(kernel, device, rows):
    conv1d = torch.nn.Conv1d(1, 1, 3, bias=False, device=device)
    conv1d.weight.data = torch.tensor([[[100.0, 10, 1]]], device=device)
    x = torch.tensor([0.0, 1, 2, 3] * rows, device=device).view(rows, 1, 4)
    layer, offsets = kernel.layers.causal_conv1d_forward(), torch.arange(rows + 1, device=device)
    out = layer(conv1d, x, None, 0, cu_seq_lens_q=3 * offsets)
    assert out.flatten().tolist() == [0, 1, 12, 123] * rows
    if device == "cpu":  # A GPU asserts.
        with pytest.raises(ValueError, match="end at the number of tokens"):
            layer(conv1d, x, None, 0, cu_seq_lens_q=torch.tensor([0, 1, 3, 6][: rows + 2]))


@pytest.mark.parametrize("name", ["cu_seqlens", "cu_seq_lens_q"])
def test_boundaries_that_cannot_be_honoured_raise(convolve, device, name):
    with pytest.raises(TypeError, match=f"{name} must be a tensor"):
        convolve([1, 2, 3], **{name: (0, 3)})
    # The first may mean padding at the end, or an input from a cache at the start.
    for offsets in ([0, 1, 2], [0, 2, 4], [1, 2, 3], [0, 4, 3]) if device == "cpu" else ():
        with pytest.raises(ValueError, match=f"{name} must start at 0"):
            convolve([1, 2, 3], **{name: offsets})


@pytest.mark.parametrize("ids", [0, [0, 1], [[[0, 1]]]], ids=str)
def test_ids_of_the_wrong_rank_are_reported_as_given(convolve, device, ids):
    ids = torch.tensor(ids, device=device)
    with pytest.raises(ValueError, match="seq_idx must have shape") as error:
        convolve([1, 2, 3], seq_idx=ids)
    assert str(error.value).endswith(f"got {tuple(ids.shape)}")


@pytest.mark.parametrize("keywords", [{"initial_states": [[[1, 2]]]}, {"return_final_states": 1}])
def test_states_raise(convolve, keywords):
    with pytest.raises(TypeError, match=next(iter(keywords))):
        convolve([1, 2, 3], **keywords)


def test_the_function_takes_transformers_offsets_by_name(kernel, device):
    """transformers drops each keyword that an installed package's signature lacks."""
    x, weight = torch.arange(1.0, 7, device=device).view(2, 1, 3), torch.tensor([[100.0, 10, 1]])
    offsets = torch.tensor([0, 2, 3, 6, 6], device=device)
    out = kernel.causal_conv1d_fn(x, weight.to(device), cu_seq_lens_q=offsets)
    assert out.flatten().tolist() == [1, 12, 3, 4, 45, 456]
    with pytest.raises(ValueError, match="cu_seq_lens_q must not be given with states"):
        kernel.causal_conv1d_fn(x, weight, return_final_states=True, cu_seq_lens_q=offsets)
    if device == "cpu":
        with pytest.raises(ValueError, match=r"cu_seq_lens_q must .* end at the number of tokens"):
            kernel.causal_conv1d_fn(x, weight, cu_seq_lens_q=offsets[:3])
