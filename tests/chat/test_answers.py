"""The chat process's own work, in this process."""

from types import SimpleNamespace

import pytest
import torch
from peft import PeftModel
from tokenizers import Tokenizer, decoders, models, normalizers
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoTokenizer, PreTrainedTokenizerFast

import loraworks
from app.inference.schemas import ChatRequest
from loraworks.chat.answers import StreamedAnswer
from loraworks.chat.model_cache import ModelCache
from loraworks.chat.requests import GenerationRequest, ModelSource, OutputRules
from loraworks.data.rendering.responses import ResponseFormat
from tests.chat.stock import greedy, talkative, user
from tests.support import trl_templates
from tests.support.chats import complete

ASKED = user("the ferry leaves at nine")
BRIEF = {"max_steps": 3, "eval_fraction": 0, "fast_path": False, "learning_rate": 0.05}


def trained(settings, folder, **changes):
    spec = settings | BRIEF | changes
    loraworks.train(spec, folder)
    return ModelSource(
        spec["base_model"], str(folder / ("model" if "method" in changes else "adapter")), "tuned"
    )


def variant(source, name, **changes):
    return ModelSource(source.base_model, source.export, name, **changes)


def events_of(cache, source, messages=ASKED, **options):
    request = ChatRequest(
        **{"model": "m", "messages": messages, "temperature": 0, "max_tokens": 12} | options
    )
    return complete(cache, GenerationRequest(source=source, **request.generation_options()))


def ask(*arguments, **options):
    events, result = events_of(*arguments, **options)
    ending = SimpleNamespace(**dict(result), finish_reason=events[-1].finish_reason)
    return "".join(event.text for event in events), ending


@pytest.fixture(scope="module")
def settings(settings, tmp_path_factory):
    return settings | {"base_model": talkative(tmp_path_factory.mktemp("base"))}


@pytest.fixture
def cache():
    return ModelCache(torch.device("cpu"))


@pytest.fixture(scope="module")
def plain(settings, tmp_path_factory):
    return trained(settings, tmp_path_factory.mktemp("plain"))


def test_adapters_share_one_base_and_leave_no_trace_on_it(cache, settings, tmp_path):
    settings = settings | {"base_model": (base := talkative(tmp_path / "base", "qwen2"))}
    kinds = [
        {"train_biases": "all", "modules_to_save": ["lm_head"]},
        {"new_tokens": ["leaves at"], "use_dora": True},
        {},
    ]
    sources = [trained(settings, tmp_path / str(n), **kind) for n, kind in enumerate(kinds)]
    answers = [ask(cache, source)[0] for source in sources]
    assert answers == [greedy(base, source.export, ASKED) for source in sources]
    assert ask(cache, sources[0])[0] == answers[0]
    before = greedy(base, sources[2].export, ASKED, tuned=False)
    assert ask(cache, variant(sources[0], "base"))[0] == ask(cache, variant(sources[1], "stock"))[0] == before
    assert len({before, *answers}) == 4
    weights = [cache.get(s).model.get_decoder().layers[0].mlp.up_proj.weight for s in sources]
    assert len({weight.data_ptr() for weight in weights}) == 1


def test_the_template_and_the_system_prompt_are_those_of_training(cache, settings, tmp_path):
    template = "{% for m in messages %}<turn>{{ m.role }} {{ m.content }}</turn>{% endfor %}"
    template += "{% if add_generation_prompt %}<turn>assistant {% endif %}"
    source = trained(settings, tmp_path, chat_template=template, system_prompt="slow tea")
    other = [{"role": "system", "content": "bell"}, *ASKED]
    for name, messages, start in [
        ("tuned", ASKED, "<turn>system slow tea</turn><turn>user the"),
        ("base", ASKED, "<turn>system slow tea</turn><turn>user the"),
        ("tuned", other, "<turn>system bell</turn><turn>user the"),
        ("stock", ASKED, "<|im_start|>user\nthe"),
    ]:
        loaded = cache.get(variant(source, name))
        assert (
            loaded.vocabulary.tokenizer.decode(loaded.prompt(messages).ids)
            .removeprefix("<s>")
            .startswith(start)
        )
    assert ask(cache, source, other)[0] == greedy(source.base_model, source.export, other)


def test_a_checkpoint_answers_as_a_run_that_ended_there(cache, settings, tmp_path):
    settings = settings | {"lr_scheduler": "constant"}
    longer = trained(settings, tmp_path / "longer", save_steps=2)
    shorter = trained(settings, tmp_path / "shorter", max_steps=2)
    weights = str(tmp_path / "longer/checkpoints/step-000002/weights.safetensors")
    answer = ask(cache, variant(longer, "tuned", checkpoint=weights))[0]
    assert answer == greedy(shorter.base_model, shorter.export, ASKED) != ask(cache, longer)[0]


def test_a_whole_model_answers(cache, settings, tmp_path):
    source = trained(settings, tmp_path, method="full", rank=16)
    assert ask(cache, source)[0] == greedy(source.export, source.export, ASKED, tuned=False)


@pytest.mark.serving
@pytest.mark.parametrize("quantization", ["4bit", "8bit"])
def test_a_quantised_base_answers_as_it_did_in_training(cache, settings, tmp_path, quantization):
    spec = settings | BRIEF | {"quantization": quantization, "sample_prompts": [ASKED[0]["content"]]}
    spec["base_model"] = talkative(tmp_path / "base", hidden_size=64, intermediate_size=64)
    (sample,) = loraworks.train(spec, tmp_path / "run")["samples"]
    source = ModelSource(spec["base_model"], str(tmp_path / "run/adapter"), "tuned")
    assert ask(cache, source, max_tokens=64)[0].strip() == sample["after"]
    assert ask(cache, variant(source, "base"), max_tokens=64)[0].strip() == sample["before"]


def test_an_encoder_decoder_answers(cache, settings, tmp_path):
    source = trained(settings, tmp_path / "run", base_model=talkative(tmp_path / "base", "t5"))
    tokenizer = AutoTokenizer.from_pretrained(source.export)
    model = PeftModel.from_pretrained(AutoModelForSeq2SeqLM.from_pretrained(source.base_model), source.export)
    ids = model.generate(**tokenizer(ASKED[0]["content"], return_tensors="pt"), max_new_tokens=12)
    assert ask(cache, source)[0] == tokenizer.decode(ids[0], skip_special_tokens=True) != ""
    one_of = {"type": "json_schema", "json_schema": {"schema": {"enum": [1, 2]}}}
    assert ask(cache, source, response_format=one_of)[0].strip() in ("1", "2")
    with pytest.raises(loraworks.LoraworksError, match="no chat template"):
        ask(cache, source, tools=[{"type": "function", "function": {"name": "f"}}])


def test_each_option_takes_effect(cache, plain):
    source = variant(plain, "base")
    whole, result = ask(cache, source, max_tokens=60)
    assert (result.completion_tokens, result.finish_reason) == (60, "length")
    stop = whole[9:12]
    cut, result = ask(cache, source, max_tokens=60, stop=stop)
    assert (cut, result.finish_reason) == (whole.partition(stop)[0], "stop")
    sampled = [ask(cache, source, temperature=1, seed=seed)[0] for seed in (1, 1, 2, None, None)]
    assert sampled[0] == sampled[1]
    assert len(set(sampled)) == 4
    assert ask(cache, source, temperature=2, top_p=0, max_tokens=60)[0] == whole
    for penalty in ("frequency_penalty", "presence_penalty"):
        assert len(set(ask(cache, source, max_tokens=60, **{penalty: -2})[0])) < len(set(whole))
    with pytest.raises(loraworks.LoraworksError, match="takes 1 to 4,095"):
        ask(cache, source, user("tea " * 5000))


def test_no_half_character_and_no_start_of_a_stop_string_is_streamed():
    tokenizer = trl_templates.tokenizer("phi3")
    answer = StreamedAnswer(ResponseFormat(tokenizer), [], OutputRules(), ["END"])
    parts = [answer.add(token, None).answer for token in tokenizer.encode("aéENaEND")]
    assert (parts, answer.finish_reason) == (["a", "", "é", "", "", "ENa", "", "", ""], "stop")


def test_characters_that_are_spelt_in_byte_tokens_are_streamed_once():
    """As in Llama 2, Mistral and Gemma, whose decoder gives up on a run of bytes that ends half way."""
    tokens = ["▁", "a", "▁a", *(f"<0x{byte:02X}>" for byte in range(256))]
    backend = Tokenizer(models.BPE({t: id for id, t in enumerate(tokens)}, [("▁", "a")], byte_fallback=True))
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    backend.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    )
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>")
    answer, text = StreamedAnswer(ResponseFormat(tokenizer), [], OutputRules(), []), "a a\n😀🎉  a é"
    parts = [answer.add(token, None).answer for token in backend.encode(text).ids]
    assert "".join(parts) + answer.add(tokenizer.eos_token_id, "stop").answer == text


def test_too_many_logprobs_are_refused(cache, plain):
    with pytest.raises(loraworks.LoraworksError, match="could return 672,000 log-probabilities"):
        ask(cache, plain, n=16, max_tokens=2000, logprobs=True, top_logprobs=20)


@pytest.mark.parametrize("arguments", [r'{"\ud800": 1}', r'{"a": "\ud800"}', '{"a": NaN}'])
def test_an_earlier_call_whose_arguments_are_not_json_is_refused(cache, plain, arguments):
    call = {"id": "1", "function": {"name": "f", "arguments": arguments}}
    turns = [*ASKED, {"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": "a"}]
    with pytest.raises(loraworks.LoraworksError, match="only finite numbers and valid Unicode"):
        ask(cache, plain, turns)


def test_each_of_n_answers_is_the_one_that_its_seed_gives_alone(cache, plain):
    events, result = events_of(cache, plain, temperature=1, seed=5, n=3)
    answers = ["".join(event.text for event in events if event.index == index) for index in range(3)]
    alone = [ask(cache, plain, temperature=1, seed=seed) for seed in (5, 6, 7)]
    assert answers == [text for text, _ in alone]
    assert len(set(answers)) == 3
    assert result.completion_tokens == sum(each.completion_tokens for _, each in alone)


def test_logprobs_are_those_of_the_stock_model(cache, plain):
    events, _ = events_of(cache, variant(plain, "base"), logprobs=True, top_logprobs=3)
    given = [event.logprobs for event in events if event.logprobs]
    tokenizer = AutoTokenizer.from_pretrained(plain.export)
    prompt = tokenizer.apply_chat_template(ASKED, add_generation_prompt=True, return_tensors="pt")
    stock = AutoModelForCausalLM.from_pretrained(plain.base_model).generate(
        **prompt, max_new_tokens=12, do_sample=False, output_logits=True, return_dict_in_generate=True
    )
    for ours, logits in zip(given, stock.logits, strict=True):
        values, ids = logits[0].log_softmax(0).topk(3)
        assert [each.logprob for each in ours.top_logprobs] == pytest.approx(values.tolist(), abs=1e-4)
        assert [bytes(each.bytes).decode(errors="replace") for each in ours.top_logprobs] == [
            tokenizer.decode([id]) for id in ids
        ]
        assert (ours.token, ours.logprob) == (ours.top_logprobs[0].token, ours.top_logprobs[0].logprob)
