"""The sizes that --keep and --max-kl lead to."""

import random
from dataclasses import replace

import hyperexpert
import pytest
import torch
import transformers as hf
from hyperexpert.models.portable import portable_units
from hyperexpert.runtime.families import FAMILIES
from hyperexpert.shrinking.budget import widths_for
from hyperexpert.shrinking.options import Options
from hyperexpert.shrinking.rehearsal import check_shrinkable
from hyperexpert.shrinking.survey import outline
from tiny import LLAMA, VOCABULARY, tiny_model

LETTERS = "".join(random.Random(0).choices(VOCABULARY[4:], k=12_000))
QUICK = {"tokens": 1024, "passes": 0, "quiet": True}


def portable_widths(config, keep):
    with torch.device("meta"):
        model = hf.AutoModelForCausalLM.from_config(config)
    check_shrinkable(model, Options(keep, portable=True))
    surveys = {
        i: replace(outline(hyperexpert.read_block(model, i)), units=portable_units(model, i))
        for i in range(config.num_hidden_layers)
    }
    return [widths[-1] for widths in widths_for(surveys, keep, even=True).values()]


@pytest.mark.parametrize(
    ("width", "keep", "wanted"),
    [(14_336, 0.5, 7168), (14_336, 0.33, 4608), (1536, 0.75, 1152), (14_400, 0.5, 7200)],
)
def test_a_portable_width_suits_k_quants_where_that_costs_little(width, keep, wanted):
    assert portable_widths(hf.LlamaConfig(intermediate_size=width, num_hidden_layers=1), keep) == [
        wanted
    ]


def test_routers_do_not_count_against_keep():
    sizes = {"hidden_size": 1024, "intermediate_size": 512, "num_local_experts": 32}
    assert portable_widths(hf.GraniteMoeConfig(**sizes, num_hidden_layers=1), 0.5) == [256]


def test_a_doubled_mlp_stays_double():
    layers = {"layer_types": ["sliding_attention", "full_attention", "full_attention"]}
    config = hf.Gemma4TextConfig(
        **LLAMA, **layers, num_kv_shared_layers=1, use_double_wide_mlp=True
    )
    assert portable_widths(config, 0.55) == [12, 12, 24]


def test_what_no_config_can_describe_is_refused_before_the_work(tokenizer):
    FAMILIES["llama"] = hyperexpert.Family(width="no_such_width")
    model = tiny_model("llama")
    model.register_forward_pre_hook(lambda *_: pytest.fail("the model ran"))
    with pytest.raises(ValueError, match="'no_such_width', which the config lacks"):
        hyperexpert.shrink(model, tokenizer, 0.5, portable=True)


@pytest.mark.parametrize(
    "documents",
    [
        [LETTERS[:600] * 400],
        [LETTERS[:600]] * 400,
        [LETTERS[:600] + str(n % 8) * n for n in range(20)],
        [LETTERS[:600]],
    ],
    ids=["one file", "equal records", "nearly equal records", "short"],
)
def test_max_kl_is_refused_where_the_text_cannot_tell(tokenizer, documents):
    with pytest.raises(ValueError, match="too little text to tell whether `max_kl` holds"):
        hyperexpert.shrink(tiny_model("llama"), tokenizer, max_kl=0.1, documents=documents, **QUICK)


@torch.no_grad()
def test_max_kl_holds_on_the_users_text_although_it_repeats(tokenizer):
    teacher, given = tiny_model("llama"), [LETTERS[:8000] * 20]
    model = hyperexpert.shrink(tiny_model("llama"), tokenizer, max_kl=0.1, documents=given, **QUICK)
    own = model.shrink_record["held_out_text"]
    assert own["tokens"] >= 2048 and 0.05 < own["kl"] <= 0.1
    fresh = torch.tensor(tokenizer.encode(LETTERS[8000:11_199])).view(-1, 16)
    fresh[:, 0] = tokenizer.bos_token_id
    wanted, found = (m(fresh).logits.log_softmax(-1) for m in (teacher, model))
    assert (wanted.exp() * (wanted - found)).sum(-1).mean() == pytest.approx(own["kl"], rel=0.15)
