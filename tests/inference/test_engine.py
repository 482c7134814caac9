"""The engine against its twin, transformers' own `generate` on one prompt at a time."""

import json
import math
import random
from concurrent.futures import ThreadPoolExecutor
from itertools import groupby, product
from pathlib import Path

import pytest
import torch
from transformers import NoRepeatNGramLogitsProcessor

import lorakit
from lorakit.adapter.open import open_named
from lorakit.inference import engine as scheduling
from lorakit.inference import kv_cache
from lorakit.inference.constraints import OneOf
from lorakit.inference.engine import Engine
from lorakit.inference.generate import Answerer
from lorakit.inference.request import GenerationConfig, Request
from lorakit.model import FUSED_LORA, Speedups, has_int8_kernel
from lorakit.model.load import load_for_generation, load_on_one_base
from lorakit.model.logprobs import base_of
from lorakit.model.packing import token_bytes
from tests.families import FAMILIES, IS_OLD, LLAMA, LONG_ROPE, SWEEP
from tests.models import all_patches, generate, lora_model, needs_int8

END = 0
SYSTEM = list(range(30, 42))
PROMPTS = [
    [*SYSTEM, 7, 8, 9],
    [5],
    [*SYSTEM, 7, 8, 9],
    [*SYSTEM, 7, 60, 61, 7, 60, 61, 7],
    SYSTEM[:5],
    [*range(100, 140)],
]


def stock(model, prompt, tokens, stops=(END,), **options):
    ids = torch.tensor([prompt])
    if size := options.pop("no_repeat_ngram_size", 0):  # transformers would count the prompt too.
        ban = NoRepeatNGramLogitsProcessor(size)
        options["logits_processor"] = [lambda seen, scores: ban(seen[:, len(prompt) :], scores)]
    options |= {
        "max_new_tokens": tokens,
        "eos_token_id": list(stops),
        "pad_token_id": END,
        "do_sample": False,
    }
    new = model.generate(input_ids=ids, attention_mask=torch.ones_like(ids), **options)[0, len(prompt) :]
    return [token for token in new.tolist() if token not in stops]


def passes_of(model):
    """Gets the number of tokens in each forward pass from now on."""
    Engine(model)
    sizes = []
    model.get_input_embeddings().register_forward_hook(lambda _, ids, out: sizes.append(ids[0].numel()))
    return sizes


@pytest.fixture(scope="module")
def model(tiny):
    return lora_model(tiny, new_tokens=3).eval()


@pytest.fixture
def crowded(monkeypatch):
    """Prompts go through in parts, rows wait for a place, and known prefixes are forgotten."""
    monkeypatch.setattr(scheduling, "STEP_TOKENS", 16)
    monkeypatch.setattr(scheduling, "MOST_RUNNING", 3)
    monkeypatch.setattr(kv_cache, "_IDLE_SLOTS", 4)
    monkeypatch.setattr(kv_cache, "_GATHERED_KEYS", 64)


@pytest.mark.parametrize("family", SWEEP)
def test_every_family_answers_as_stock_generate_does(family, save_random_model, crowded):
    model = lora_model(save_random_model(family, **FAMILIES[family][0])).eval()
    assert Engine(model).packs == all_patches(model).packs  # test_families.py holds that to the table.
    assert generate(model, PROMPTS, GenerationConfig(12), [END]) == [stock(model, ids, 12) for ids in PROMPTS]
    searched = generate(model, PROMPTS[3:], GenerationConfig(6, num_beams=3), [END])
    assert searched == [stock(model, ids, 6, num_beams=3) for ids in PROMPTS[3:]]


def test_a_request_that_reaches_the_long_angles_leaves_the_others_theirs(save_random_model):
    model = lora_model(save_random_model("llama", **LLAMA, **LONG_ROPE))
    sizes, prompts = passes_of(model), [[5, 6], PROMPTS[-1], [7, 8, 9]]
    answers = generate(model, prompts, GenerationConfig(5), [END])
    assert sizes[0] == 2 and 3 in sizes  # Packed, and so not padded.
    assert answers == [stock(model, ids, 5) for ids in prompts]


@pytest.mark.skipif(IS_OLD, reason="LFM2 is not packed")
def test_the_cache_takes_the_bytes_that_the_probe_counted(save_random_model):
    engine = Engine(model := lora_model(save_random_model("lfm2", **FAMILIES["lfm2"][0])))
    list(engine.run([Request(SYSTEM, GenerationConfig(2), [END])]))
    assert token_bytes(base_of(model)) == sum(pool[0].nbytes for own in engine._cache.layers for pool in own)


def test_a_model_whose_tokens_meet_outside_attention_is_not_packed(tiny):
    model = lora_model(tiny)
    model.get_input_embeddings().register_forward_hook(lambda _, ids, out: out + out.roll(1, 1))
    assert not Engine(model).packs


@pytest.mark.parametrize("options", [{"repetition_penalty": 1.7}, {"no_repeat_ngram_size": 2}])
@pytest.mark.parametrize("search", [{}, {"num_beams": 3, "length_penalty": 0.3}])
def test_penalties_and_beams_equal_stock_generate(model, options, search):
    stops = [END, *stock(model, PROMPTS[0], 5, **options)[3:]]
    expected = [stock(model, ids, 10, stops, **options, **search) for ids in PROMPTS]
    assert generate(model, PROMPTS, GenerationConfig(10, **options, **search), stops) == expected


def test_random_requests_get_what_stock_batches_give_them(model, crowded):
    def requests():
        draw = random.Random(0)
        for seed in range(40):
            prompt = [*SYSTEM[: draw.randrange(12)], *draw.choices(range(1, 5), k=draw.randrange(1, 20))]
            config = GenerationConfig(draw.choice([1, 9]), draw.choice([0, 0.3]), 0.9, seed)
            choices = [
                [*draw.choices(range(1, 4), k=draw.randrange(12)), END] for _ in range(draw.randrange(9))
            ]
            yield Request(prompt, config, [END], OneOf(choices) if choices else None)

    packed, padded = Engine(model), Engine(model)
    padded.packs = False
    for ours, twin in zip(packed.run(requests()), padded.run(requests()), strict=True):
        assert (ours.ids, ours.finish_reason) == (twin.ids, twin.finish_reason)
        assert ours.logprobs == pytest.approx(twin.logprobs, abs=1e-4)
    assert packed._cache.slots_in_use == 0


@pytest.fixture(scope="module")
def terse(tiny):
    """It has eight likely tokens, so beams stop early and late, and repeat themselves."""
    model = lora_model(tiny).eval()
    model.get_output_embeddings().register_forward_hook(
        lambda _, hidden, logits: 8 * logits + 20 * (torch.arange(logits.shape[-1]) < 8)
    )
    return model


@pytest.mark.parametrize("penalty", [-0.5, 0.9, 2.0])
@pytest.mark.parametrize(("beams", "stops", "ngram"), [(10, [END], 4), (2, [END, 3], 2), (4, [END, 1, 2], 0)])
def test_beams_end_where_those_of_stock_generate_do(terse, crowded, beams, stops, ngram, penalty):
    options = {"num_beams": beams, "length_penalty": penalty, "no_repeat_ngram_size": ngram}
    expected = [stock(terse, ids, 14, stops, **options) for ids in PROMPTS[1:]]
    assert generate(terse, PROMPTS[1:], GenerationConfig(14, **options), stops) == expected


def test_constrained_beams_among_other_requests_get_what_stock_batches_give_them(terse, crowded):
    def requests():
        draw = random.Random(0)
        for _ in range(30):
            choices = [
                [*draw.choices(range(1, 4), k=draw.randrange(9)), END] for _ in range(draw.randrange(9))
            ]
            config = GenerationConfig(draw.choice([1, 6]), num_beams=draw.choice([1, 2, 5]))
            yield Request(draw.choice(PROMPTS), config, [END], OneOf(choices) if choices else None)

    packed, padded = Engine(terse), Engine(terse)
    padded.packs = False
    for ours, twin in zip(packed.run(requests()), padded.run(requests()), strict=True):
        assert (ours.ids, ours.finish_reason) == (twin.ids, twin.finish_reason)
    assert packed._cache.slots_in_use == 0


def test_searches_run_together_read_their_prompt_once_and_tell_only_their_end(tiny):
    sizes, told = passes_of(model := lora_model(tiny)), []
    asked = [
        Request([*SYSTEM, n], GenerationConfig(3, num_beams=4), [], on_tokens=told.append) for n in (1, 2)
    ]
    assert list(Engine(model).run(asked)) == told
    assert sizes == [len(SYSTEM) + 2, 8, 8]


def test_beams_that_share_nothing_stay_within_the_cache_and_a_cancelled_search_frees_it(model):
    engine, used = Engine(model, 120 * token_bytes(base_of(model))), []
    apart = OneOf([*[n] * 10, END] for n in range(1, 7))
    asked = [Request([5], GenerationConfig(11, num_beams=6), [END], apart.copy()) for _ in range(5)]
    for request in asked:
        engine.add(request)
    while engine.is_busy:
        engine.step()
        used.append(engine._cache.slots_in_use)
        if len(used) == 8:
            asked[-1].cancel()
    assert [len(request.ids) for request in asked] == [10, 10, 10, 10, 0]
    assert max(used) <= 120 + 30 and used[-1] == 0


def test_answers_that_outgrow_the_cache_take_turns_and_stay_the_same(model):
    def requests():
        """After so many short answers, the engine counts on more."""
        for n in range(40):
            config = GenerationConfig(2 if n < 20 else 40, n % 2, seed=n, num_beams=3 if n % 8 == 0 else 1)
            yield Request([5, 6, 10 + n], config, [], given=range(50, 80) if n == 39 else ())

    small, sizes = Engine(model, 200 * token_bytes(base_of(model))), passes_of(model)
    expected = list(Engine(model).run(requests()))
    roomy, sizes[:] = [*sizes], []
    for got, twin in zip(small.run(requests()), expected, strict=True):
        assert got.ids == twin.ids and got.logprobs == pytest.approx(twin.logprobs, abs=1e-4)
    assert sum(sizes) > sum(roomy) and len(sizes) < 20 * 40 / 3  # Some twice, and never one by one.
    assert len(small._cache.layers[0][0]) <= 250


def test_a_shared_prefix_and_forced_tokens_take_no_pass_of_their_own(tiny):
    sizes = passes_of(model := lora_model(tiny))
    labels = OneOf([[1, 2, 3, 4, 4, 4, END], [1, 2, 3, 5, 5, 5, END]])
    asked = [Request([*SYSTEM, 50 + n], GenerationConfig(9), [END], labels.copy()) for n in range(5)]
    assert all(len(request.ids) == 6 for request in Engine(model).run(asked))
    assert sizes == [len(SYSTEM) + 5 * (1 + 3)]


def test_padded_attention_copies_a_long_shared_prefix_for_only_a_few_rows_at_a_time():
    sequences = [[*range(3000), 3000 + n] for n in range(128)]
    batches = kv_cache.Pass(None, sequences, [1] * 128, torch.device("cpu"), False).batches
    assert max(slots.numel() for _, slots, _ in batches) <= kv_cache._GATHERED_KEYS
    assert torch.cat([places for places, _, _ in batches]).flatten().tolist() == [*range(128)]


def test_in_a_stock_batch_a_short_answer_is_told_before_a_long_one_ends(model):
    engine, ended = Engine(model), []
    engine.packs = False
    choices = ([[1, END], [2, END]], [[*tokens, END] for tokens in product([1, 2], repeat=3)])
    short, long = (Request([5], GenerationConfig(9), [END], OneOf(own)) for own in choices)
    short.on_tokens = lambda _: ended.append((short.finish_reason, long.finish_reason))
    list(engine.run([short, long]))
    assert ended[0] == ("stop", None)


def test_right_guesses_save_passes(tiny, monkeypatch):
    monkeypatch.setattr(scheduling, "_SPARE_TOKENS", 30)
    sizes = passes_of(model := lora_model(tiny))
    quoted = [11, 12, 13, 14, 15, 16]
    free = OneOf([[*quoted, END], *([*quoted[:n], 99, END] for n in range(6))])
    model.get_output_embeddings().register_forward_hook(
        lambda *hook: hook[2].index_fill(2, torch.tensor(99), -99)
    )
    [request] = Engine(model).run([Request([9, 10, *quoted, 9, 10], GenerationConfig(9), [END], free)])
    assert (request.ids, len(sizes)) == (quoted, 1)


def test_a_finished_row_gives_its_place_to_a_waiting_one(tiny, monkeypatch):
    monkeypatch.setattr(scheduling, "MOST_RUNNING", 2)
    monkeypatch.setattr(scheduling, "_SPARE_TOKENS", 0)
    sizes = passes_of(model := lora_model(tiny))
    list(
        Engine(model).run(
            Request([5 + n], GenerationConfig(tokens), []) for n, tokens in enumerate([6, 2, 2, 2])
        )
    )
    assert sizes == [2] * 6


@pytest.mark.parametrize("packs", [True, False])
def test_a_given_answer_gets_the_models_probability(model, crowded, packs):
    answer, engine = [*range(50, 70), END], Engine(model)
    engine.packs = packs
    impossible = Request([5], GenerationConfig(1), [END], OneOf([[1, END], [2, END]]), given=[3, END])
    request, _ = engine.run([Request(SYSTEM, GenerationConfig(1), [END], given=answer), impossible])
    logits = model(torch.tensor([SYSTEM + answer])).logits[0, len(SYSTEM) - 1 : -1]
    expected = logits.log_softmax(-1)[range(len(answer)), answer]
    assert request.logprobs == pytest.approx(expected.tolist(), abs=1e-4)
    assert sum(impossible.logprobs) == -math.inf


def test_sampling_draws_from_the_nucleus_in_proportion():
    logits, drawn = torch.tensor([0.05, 0.5, 0.15, 0.3]).log().numpy(), []
    for seed in range(1000):
        request = Request([1], GenerationConfig(1, 1.0, 0.7, seed), [])
        request.start(10)
        request.choose(logits)
        drawn += request.ids
    assert set(drawn) == {1, 3}
    assert drawn.count(1) / 1000 == pytest.approx(0.5 / 0.8, abs=0.05)


def test_an_interrupted_pass_leaves_nothing_half_written(tiny):
    def interrupt(*_):
        hook.remove()
        raise KeyboardInterrupt

    engine = Engine(model := lora_model(tiny))
    hook = model.get_base_model().transformer.h[1].register_forward_pre_hook(interrupt)
    with pytest.raises(KeyboardInterrupt):
        next(engine.run([Request(SYSTEM, GenerationConfig(5), [END])]))
    assert next(engine.run([Request(SYSTEM, GenerationConfig(5), [END])])).ids == stock(model, SYSTEM, 5)


def test_the_bases_generation_config_does_not_reach_the_answer(save_random_model):
    folder = save_random_model("gpt_neo", **FAMILIES["gpt_neo"][0])
    asked = [{"temperature": 0}, {"num_beams": 2}]
    before = [lorakit.generate(folder, "hi", max_new_tokens=20, **options) for options in asked]
    settings = {"no_repeat_ngram_size": 1, "do_sample": True, "num_beams": 4, "min_new_tokens": 30}
    Path(folder, "generation_config.json").write_text(json.dumps(settings))
    assert [lorakit.generate(folder, "hi", max_new_tokens=20, **options) for options in asked] == before


@needs_int8
@pytest.mark.parametrize("family", ["gpt2", "gemma2", *([] if IS_OLD else ["lfm2"])])
def test_in_int8_an_answer_is_the_same_bit_for_bit_among_others(family, save_random_model):
    shape = {**LLAMA, "sliding_window": 8, "attn_logit_softcapping": 0.1} if family == "gemma2" else {}
    model = lora_model(save_random_model(family, **FAMILIES[family][0] | shape), quantize="int8")
    all_patches(model.requires_grad_(False), sparse=False)

    def answers(prompts):
        return list(
            Engine(model).run(Request(ids, GenerationConfig(12, 1.0, seed=1), [END]) for ids in prompts)
        )

    assert Engine(model).packs
    for together, [alone] in zip(answers(PROMPTS), (answers([ids]) for ids in PROMPTS), strict=True):
        assert together.ids == alone.ids
        # Gemma caps its logits with torch's tanh, whose last bit depends on the place in the tensor.
        assert together.logprobs == pytest.approx(alone.logprobs, abs=1e-6 if family == "gemma2" else 0)


@needs_int8
@pytest.mark.parametrize(("window", "softcap"), [(2**31, 0.0), (5, 0.0), (2**31, 2.0)])
def test_the_attention_kernel_equals_its_twin(window, softcap):
    from lorakit.fast.paged import paged_attention

    torch.manual_seed(0)
    sequences = [torch.randperm(50)[:length].tolist() for length in (1, 37, 16, 20, 17)]
    step = kv_cache.Pass(None, sequences, [1, 1, 16, 3, 2], torch.device("cpu"), True)
    inputs = (
        torch.randn(23, 6, 32),
        torch.randn(50, 2, 32),
        torch.randn(50, 2, 32),
        step,
        0.3,
        window,
        softcap,
    )
    torch.testing.assert_close(paged_attention(*inputs), kv_cache.padded_attention(*inputs))


@pytest.mark.parametrize("quantize", ["none", pytest.param("int8", marks=needs_int8)])
def test_threads_on_one_loaded_model_get_what_one_gets(trained, quantize):
    loaded = lorakit.load(trained.output, quantize=quantize)

    def answer(number):
        options = {"num_beams": 1 + number % 3, "temperature": 0, "max_new_tokens": 6}
        return lorakit.generate(loaded, f"hello {number}", **options).texts

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(answer, range(12))) == list(map(answer, range(12)))


@pytest.mark.parametrize("quantize", ["none", pytest.param("int8", marks=needs_int8)])
def test_adapters_on_one_base_share_its_weights_and_answer_as_alone(trained, sorter, tiny, quantize):
    specs = [open_named(folder, False).spec() for folder in (sorter.output, trained.output, tiny)]
    models = load_on_one_base(specs, quantize)
    for spec, model in zip(specs, models, strict=True):
        prompts = [[5, 6, spec.vocab_size - 1], SYSTEM]
        alone, shared = (
            [r.logprobs for r in Engine(own).run(Request(ids, GenerationConfig(8), []) for ids in prompts)]
            for own in (load_for_generation(spec, quantize), model)
        )
        assert shared == alone
    layers = [getattr(layer := m.transformer.h[0].mlp.c_fc, "base_layer", layer) for m in models]
    assert len({id(getattr(layer, "matrix", layer.weight)) for layer in layers}) == 1


def test_in_16_bits_an_adapted_layer_gives_fp32_as_the_layers_around_it_expect(sorter, monkeypatch):
    """A GPU's default."""
    chosen = ("none", Speedups("bf16", [FUSED_LORA]))
    monkeypatch.setattr("lorakit.model.load._for_generation", lambda *_: chosen)
    model, given = load_for_generation(open_named(sorter.output, False).spec()), set()
    layer = model.transformer.h[0].attn.c_attn
    layer.register_forward_hook(lambda _, inputs, out: given.add(out.dtype))
    list(Engine(model).run([Request(SYSTEM, GenerationConfig(2), [END])]))
    assert (layer.base_layer.weight.dtype, given) == (torch.bfloat16, {torch.float32})


@needs_int8
def test_by_default_a_wide_model_answers_in_int8_and_a_narrow_one_in_floats(tiny, save_random_model):
    wide = save_random_model("gpt2", n_layer=1, n_embd=256, n_head=4)
    assert has_int8_kernel(load_for_generation(open_named(wide, False).spec()))
    assert not has_int8_kernel(load_for_generation(open_named(tiny, False).spec()))


@pytest.mark.parametrize("base", ["tiny", "tiny_llama"])
def test_an_unfinished_answer_has_every_whole_character_and_no_half_one(base, request):
    saved = open_named(request.getfixturevalue(base), False)
    answerer = Answerer(load_for_generation(saved.spec()), saved.template, saved.answers)
    [prompt], [ids] = saved.template.prompts([""]), saved.template.tokenizer.encode(["a🐔é漢"])
    asked, texts = answerer.request(prompt, GenerationConfig(20)), []
    for length in range(len(ids) + 1):
        asked.ids = ids[:length]
        texts.append(answerer.reply(prompt, asked).text)
    assert [text for text, _ in groupby(texts)] == ["", "a", "a🐔", "a🐔é", "a🐔é漢"]
