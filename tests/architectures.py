"""A small random model of any architecture, its inputs, and a comparison of `capture` with the
hidden states that the model reports itself. Nothing here knows any model by name."""

import inspect
import re
import warnings

import numpy as np
import timm
import torch
import transformers

import layerscope as ls

WIDTH, HEADS, DEPTH, SIDE, VOCABULARY = 48, 2, 3, 64, 1000
MOST_PARAMETERS = 30_000_000
SIZES = {
    WIDTH: "hidden_size d_model n_embd embed_dim emb_dim dim embedding_size embedding_dim d_embed "
    "word_embed_proj_dim pooler_hidden_size projection_dim true_hidden_size lru_width "
    "attention_hidden_size hidden_dim output_hidden_size",
    64: "intermediate_size ffn_dim d_ff n_inner encoder_ffn_dim decoder_ffn_dim d_inner dff dim_ff "
    "moe_intermediate_size ffn_hidden_size shared_expert_intermediate_size feed_forward_size "
    "intermediate_size_mlp shared_intermediate_size dense_intermediate_size mlp_dim",
    DEPTH: "num_hidden_layers n_layer n_layers num_layers encoder_layers decoder_layers depth "
    "num_decoder_layers num_encoder_layers",
    HEADS: "num_attention_heads n_head n_heads num_heads encoder_attention_heads "
    "decoder_attention_heads num_key_value_heads num_kv_heads attention_heads "
    "num_encoder_attention_heads num_decoder_attention_heads num_experts_per_tok",
    WIDTH // HEADS: "head_dim d_kv d_head kv_channels attention_head_dim",
    4: "num_experts num_local_experts n_routed_experts moe_num_experts",
    1: "n_group topk_group",
    8: "rotary_dim mamba_d_state mamba_chunk_size chunk_size linear_num_heads",
    224: "image_size",
    VOCABULARY: "vocab_size entity_vocab_size vocab_size_per_layer_input",
}
SMALL = {name: size for size, names in SIZES.items() for name in names.split()}
DERIVED = "head_dim", "num_key_value_heads", "num_experts_per_tok", "n_routed_experts", "vocab_size"
LENGTHS = 21, 13, 6


class CannotShrink(Exception):
    """The small model cannot be built, or does not run on plain inputs, without Layerscope."""


def _shrunk(config, sizes):
    """A configuration's settings, with every size that has a usual name made small."""
    own = config.to_dict()
    changes = {
        name: size
        for name, size in sizes.items()
        if name in own and (own[name] > size if type(own[name]) is int else name in DERIVED)
    }
    layers = next((own[name] for name in SIZES[DEPTH].split() if name in changes), None)
    for name, value in own.items():
        if isinstance(vars(config).get(name), transformers.PreTrainedConfig):
            changes[name] = _shrunk(getattr(config, name), sizes)
        elif isinstance(value, list | tuple) and len(value) == layers and name != "architectures":
            changes[name] = [*value[: DEPTH - 1], value[-1]]
        elif name == "image_size" and isinstance(value, list | tuple):
            changes[name] = [min(side, 256) for side in value]
        elif name == "depths":
            changes[name] = [min(depth, 2) for depth in value]
        elif re.search("token_(id|index)$", name) and type(value) is int and value >= VOCABULARY:
            changes[name] = VOCABULARY - 1 - value % 500
    derived = {"stage_names", "out_features", "out_indices"} if "stage_names" in own else set()
    return {name: own[name] for name in own.keys() - derived if name[0] != "_"} | changes


def _attempts():
    """The sizes to try, from the smallest to those that change least."""
    heads = SIZES[WIDTH // HEADS].split()
    yield SMALL
    yield {name: size for name, size in SMALL.items() if name not in heads}
    for head in (128, 64):  # rotary sections and group norms need their usual sizes
        yield SMALL | dict.fromkeys(heads, head) | dict.fromkeys(SIZES[WIDTH].split(), HEADS * head)
    yield {name: size for name, size in SMALL.items() if size in (DEPTH, VOCABULARY, 64, 4)}
    yield {}


def _inputs(model, generator):
    """Three samples, of different lengths if the model takes a mask."""
    config, accepted = model.config, inspect.signature(model.forward).parameters
    kind = "input_ids" if "input_ids" in accepted else model.main_input_name

    def noise(*shape):
        return torch.randn(shape, generator=generator)

    def text(length):
        ids = torch.randint(5, 25, (1, length), generator=generator)
        return ids.index_fill(1, torch.tensor([0]), 4)

    if kind == "input_ids":
        samples = [{kind: text(length)} for length in LENGTHS]
        for sample in samples if "attention_mask" in accepted else ():
            sample["attention_mask"] = torch.ones_like(sample[kind])
    elif kind == "pixel_values":
        vision = getattr(config, "vision_config", config)
        side = getattr(vision, "image_size", None) or SIDE
        sides = (side, side) if isinstance(side, int) else side
        frames = [vision.num_frames] if hasattr(vision, "num_frames") else []
        samples = [
            {kind: noise(1, *frames, getattr(vision, "num_channels", 3), *sides)} for _ in "abc"
        ]
    elif kind == "input_values":
        spectrogram = [getattr(config, name, None) for name in ("max_length", "num_mel_bins")]
        shapes = [spectrogram if all(spectrogram) else [400 * length] for length in LENGTHS]
        samples = [{kind: noise(1, *shape)} for shape in shapes]
    elif kind == "input_features" and hasattr(config, "max_source_positions"):
        shape = getattr(config, "num_mel_bins", 80), 2 * config.max_source_positions
        samples = [{kind: noise(1, *shape)} for _ in LENGTHS]
    elif kind == "input_features":
        bins = getattr(config, "feature_projection_input_dim", getattr(config, "num_mel_bins", 80))
        samples = [{kind: noise(1, 8 * length, bins)} for length in LENGTHS]
    else:
        raise CannotShrink(f"it takes {kind}")
    for sample, length in zip(samples, (5, 9, 7), strict=True):
        if "decoder_input_ids" in accepted:
            sample["decoder_input_ids"] = text(length)
    return samples


def _padded(samples):
    batch = {}
    for name in samples[0]:
        parts = [sample[name][0] for sample in samples]
        batch[name] = torch.nn.utils.rnn.pad_sequence(parts, batch_first=True)
        if len({len(part) for part in parts}) > 1:
            mask = torch.arange(batch[name].shape[1]) < torch.tensor([[len(x)] for x in parts])
            batch["decoder_" * name.startswith("decoder") + "attention_mask"] = mask.long()
    return batch


def _reported(model, sample):
    """The hidden states that the model reports, as a list for each of its halves."""
    no_cache = {"use_cache": False} if getattr(model.config, "use_cache", False) else {}
    output = model(**sample, **no_cache, output_hidden_states=True)
    names = ("hidden_states", "encoder_hidden_states", "decoder_hidden_states")
    halves = [list(states) for name in names if (states := getattr(output, name, None))]
    if not halves or not all(torch.is_tensor(x) and x.isfinite().all() for h in halves for x in h):
        raise CannotShrink("it reports no hidden states")
    return halves


def _tower(model):
    """A model of two towers needs both inputs, so its text tower is asked instead."""
    has_towers = hasattr(model, "text_model") and hasattr(model, "get_text_features")
    return model.text_model if has_towers else model


@torch.no_grad()
def small_model(kind):
    """The model, three samples, and the hidden states that it reports for each."""
    reason = ""
    for sizes in _attempts():
        try:
            default = transformers.AutoConfig.for_model(kind)
            settings = _shrunk(default, sizes)
            config = type(default)(**{k: v for k, v in settings.items() if k != "model_type"})
            with torch.device("meta"):
                size = transformers.AutoModel.from_config(config).num_parameters()
            if size > MOST_PARAMETERS:
                raise CannotShrink(f"it has {size:,} parameters")
            torch.manual_seed(0)
            model = transformers.AutoModel.from_config(config, dtype=torch.float32).eval()
            samples = _inputs(model, torch.Generator().manual_seed(0))
            return model, samples, [_reported(_tower(model), sample) for sample in samples]
        except Exception as error:
            reason = reason or f"{type(error).__name__}: {error}"[:200]
    raise CannotShrink(reason)


def _mean_of_all(tokens):
    return tokens.mean(1)


def _mean_vectors(state, length=None):
    """The mean over positions of one sample's state. It is found by its shape alone: the features
    are last, except in an image whose first two axes are not the sides of a square."""
    state = state.detach().squeeze(1 if state.shape[0] != 1 and state.shape[1] == 1 else 0)
    if (
        state.ndim == 3
        and length is None
        and not state.shape[0] == state.shape[1] != state.shape[2]
    ):
        return state.mean((1, 2)).numpy()
    if length and state.ndim == 3:  # several streams for each token
        return state.movedim(state.shape.index(length), 0).flatten(1).mean(0).numpy()
    return state.flatten(0, -2).mean(0).numpy() if state.ndim > 1 else state.numpy()


def _same(first, second):
    if first.shape != second.shape:
        return False
    return np.linalg.norm(first - second) <= 1e-3 * np.linalg.norm(second) + 1e-7


def _found_among(layers, states):
    """For each reported state, the names of the captured layers that equal it in every sample."""
    return [
        [name for name, x in layers.items() if all(map(_same, x, vectors, strict=False))]
        for vectors in states
    ]


def faults_of_transformers(kind):
    """What `capture` gets wrong on this architecture. Raises `InputError` if it refuses it."""
    model, samples, reported = small_model(kind)
    is_text = "input_ids" in samples[0]
    with warnings.catch_warnings(action="ignore"):
        layers = ls.capture(model, [_padded(samples)], _mean_of_all)
        whole = ls.capture(model, samples, lambda tokens, _: tokens.mean(1))
        means, alone = (ls.capture(model, x, "mean") for x in ([_padded(samples)], samples))
    faults = _batch_faults(means, alone)
    for half in range(len(reported[0])):
        lengths = [s["input_ids"].shape[1] if is_text and not half else None for s in samples]
        states = [
            [_mean_vectors(own[half][i], n) for own, n in zip(reported, lengths, strict=True)]
            for i in range(len(reported[0][half]))
        ]
        own = {n: x for n, x in layers.items() if n.startswith("decoder_") == bool(half)}
        # A model may report its states with or without the tokens that it adds at either end.
        ways = {"": layers, " without": means, " with": whole}
        found = _found_among({n + way: x[n] for way, x in ways.items() for n in own}, states)
        blocks, shapes = sum("block_" in name for name in own), [x.shape for x in reported[0][half]]
        # The state that opens a stack is its input, and may be taken before that is complete.
        opens = [
            not i or [x, x] == shapes[i : i + 2] != shapes[i - 1 : i + 1]
            for i, x in enumerate(shapes)
        ]
        if missing := [i for i, names in enumerate(found) if not (opens[i] or names)]:
            faults.append(f"no layer equals hidden states {missing} of {len(found)}: {found}")
        by_stage = len(set(shapes)) > 1 or any("stage_" in name for name in own)
        if not by_stage and blocks not in (DEPTH, len(found) - 1, len(found)):
            faults.append(f"{blocks} blocks for {len(found)} hidden states")
    return faults


def _batch_faults(together, alone):
    differ = [
        name for name in alone if not all(map(_same, together[name], alone[name], strict=True))
    ]
    return [f"{differ} differ between a batch and single samples"] * bool(differ)


def timm_families():
    """One model of each family, with the smallest size that the names show."""
    sizes = "atto", "femto", "pico", "nano", "xxs", "tiny", "_t", "ti", "xs", "small", "_s", "b0"

    def smallest(name):
        return next((i for i, size in enumerate(sizes) if size in name), len(sizes))

    families = {family: timm.list_models(module=family) for family in timm.list_modules()}
    return {family: min(names, key=smallest) for family, names in families.items() if names}


@torch.no_grad()
def faults_of_timm(name):
    with torch.device("meta"), warnings.catch_warnings(action="ignore"):
        try:
            size = sum(each.numel() for each in timm.create_model(name).parameters())
        except RuntimeError, NotImplementedError:  # it needs real numbers to be built
            size = 0
    if size > 5 * MOST_PARAMETERS:
        raise CannotShrink(f"it has {size:,} parameters")
    torch.manual_seed(0)
    config = timm.get_pretrained_cfg(name)
    channels, *sides = config.input_size
    smaller = {"img_size": 256} if config.fixed_input_size and max(sides) > 512 else {}
    sides = sides if config.fixed_input_size and not smaller else np.minimum(sides, 256)
    model = timm.create_model(name, **smaller).eval()
    images = torch.randn(2, channels, *sides)
    for each in model.parameters():  # or many residual branches would add nothing
        if each.ndim == 1 and each.abs().max() < 1e-4:
            each.normal_(0, 0.1)
    layers = ls.capture(model, [images], "mean")
    faults = _batch_faults(layers, ls.capture(model, images.split(1), "mean"))
    if hasattr(model, "forward_intermediates"):
        states = model.forward_intermediates(images, intermediates_only=True)
    else:
        features = timm.create_model(name, features_only=True).eval()
        features.load_state_dict(model.state_dict(), strict=False)
        states = features(images)
    found = _found_among(layers, [[_mean_vectors(x[None]) for x in state] for state in states])
    if missing := [i for i, names in enumerate(found) if i and not names]:
        faults.append(f"no layer equals features {missing} of {len(found)}: {found}")
    return faults
