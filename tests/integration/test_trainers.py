"""Packed fine-tuning with the real tools takes the steps that separate samples give."""

import re
from pathlib import Path

import datasets
import peft
import pytest
import tokenizers
import torch
import transformers
import trl
from model_inputs import tokens
from tiny_models import tiny_model

PAGE = Path(__file__).parents[2] / "docs/integration.md"
SAMPLES = [sample.tolist() for sample in tokens("cpu", 19, rows=1)[0].split([5, 3, 2, 9])]
DATASET = datasets.Dataset.from_dict({"input_ids": SAMPLES})
RATE = 0.1


def loss_of_separate_samples(model, device):
    samples = [torch.tensor([sample], device=device) for sample in SAMPLES]
    losses = [
        torch.nn.functional.cross_entropy(model(ids).logits[0, :-1], ids[0, 1:], reduction="none")
        for ids in samples
    ]
    return torch.cat(losses).mean()


def settings(device, folder):
    """One plain step over all the samples, with an evaluation after it."""
    return {
        "output_dir": folder,
        "use_cpu": device == "cpu",
        "bf16": False,
        "max_steps": 1,
        "optim": "sgd",
        "learning_rate": RATE,
        "max_grad_norm": 0,
        "eval_strategy": "steps",
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }


def assert_takes_the_same_step(trainer, stock, device):
    """The loss before the step tests the logits, and the one after it the gradients too."""
    before = loss_of_separate_samples(stock, device)
    before.backward()
    torch.optim.SGD(stock.parameters(), RATE).step()
    after = loss_of_separate_samples(stock, device).item()
    trainer.train()
    logs = {key: value for log in trainer.state.log_history for key, value in log.items()}
    assert [logs["loss"], logs["eval_loss"]] == pytest.approx([before.item(), after], rel=1e-4)
    assert after != pytest.approx(before.item(), rel=1e-3)


def with_lora(model):
    torch.manual_seed(0)
    config = peft.LoraConfig(target_modules=r".*in_proj\w*", init_lora_weights=False)
    return peft.get_peft_model(model, config)


@pytest.fixture
def tokenizer():
    words = tokenizers.models.WordLevel({str(index): index for index in range(96)}, "0")
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(words), pad_token="0", eos_token="2"
    )


@pytest.mark.parametrize("variant", ["plain", "checkpointed", "lora"])
@pytest.mark.parametrize("name", ["multimodal lfm2_vl", "qwen3_5", "mamba", "jamba"])
def test_trainer(name, variant, pair, device, tmp_path):
    stock, model = map(with_lora, pair(name)) if variant == "lora" else pair(name)
    arguments = transformers.TrainingArguments(
        **settings(device, tmp_path),
        gradient_checkpointing=variant == "checkpointed",
        prediction_loss_only=True,
    )
    collator = transformers.DataCollatorWithFlattening()
    trainer = transformers.Trainer(model, arguments, collator, DATASET, DATASET)
    assert_takes_the_same_step(trainer, stock, device)


@pytest.mark.parametrize("option", ["packing", "padding_free"])
@pytest.mark.parametrize(
    "name", ["lfm2", "qwen3_5", "kimi_linear", "mamba", "jamba", "inkling", "zamba"]
)
def test_trl(name, option, pair, tokenizer, device, tmp_path):
    stock, model = pair(name)
    length = 12 if option == "packing" else None
    arguments = trl.SFTConfig(**settings(device, tmp_path), max_length=length, **{option: True})
    trainer = trl.SFTTrainer(
        model, arguments, train_dataset=DATASET, eval_dataset=DATASET, processing_class=tokenizer
    )
    assert_takes_the_same_step(trainer, stock, device)


def test_the_examples_in_the_docs(tokenizer, install, monkeypatch, tmp_path):
    model = tiny_model("lfm2", "cpu")
    monkeypatch.setattr(transformers.AutoModelForCausalLM, "from_pretrained", lambda name: model)
    monkeypatch.setattr(transformers.AutoTokenizer, "from_pretrained", lambda *_, **__: tokenizer)
    config = trl.SFTConfig
    monkeypatch.setattr(trl, "SFTConfig", lambda **k: config(**k, use_cpu=True, report_to="none"))
    monkeypatch.chdir(tmp_path)
    install()
    examples = re.findall(r"```python\n(.*?)```", PAGE.read_text(encoding="utf-8"), re.DOTALL)
    names = {"dataset": DATASET}
    exec("".join(each for each in examples if re.search("from (transformers|trl)", each)), names)
    assert names["trainer"].state.global_step
