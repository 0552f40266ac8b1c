"""`tqconf check --compare`: what each type of cache would give a deployment, and which of them to take."""

from argparse import ArgumentParser, Namespace
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from reference_kernels.formats import PRESETS
from tqconf.deploy.fit import DRIVER_BYTES
from tqconf.deploy.judging import FITTING_CASES, VariantResults, judge
from tqconf.deploy.measuring import Bench
from tqconf.machine.gpus import GIB, Gpu, choose_gpus
from tqconf.outcomes.errors import HarnessError, Refused, Violation
from tqconf.plugin.selection import parse_selection
from tqconf.quality.comparison import MEANING
from tqconf.quality.passages import LONGEST_CONTEXT, load_text
from tqconf.recipes.deployed_model import DeployedModel
from tqconf.recipes.deployment_inputs import DeploymentInputs
from tqconf.recipes.variants import Variant, applied, cache_changes
from tqconf.report.causes import counted
from tqconf.report.deployment import fit_figure, safe_limits
from tqconf.report.model import CacheComparison, CacheRow, FitFact
from tqconf.servers.engines.base import Recipe
from tqconf.servers.engines.llama import KEYS, VALUES
from tqconf.servers.placement import device_for
from tqconf.spec.architectures import DEFAULT_ARCH, architecture
from tqconf.spec.cache_types import GGML_ROW_ELEMENTS, CacheType, ggml_row_bytes
from tqconf.spec.deployment import Limits
from tqconf.spec.floors import Floors, read_floors
from tqconf.spec.models import text_config
from tqconf.speed.timing import Decoding

LLAMA_WORKING_BYTES = 1.55 * GIB  # an estimate of llama-server's CUDA context, compute buffers and recurrent states
MOST_TRIED = 3  # recommendations, of which each costs a run of all cases


def _planned_row(kind: CacheType, fitting: VariantResults) -> CacheRow:
    row = CacheRow(kind.name, kind.flags, "yes", token_bytes=fit_figure(fitting.results, FitFact.TOKEN_BYTES))
    if limits := safe_limits(fitting.results):
        row.longest_context = limits.context
    start = next((result for result in fitting.results if result.requirement == "ENG-26"), None)
    if not start or start.outcome != "passed":
        row.starts = "no" if start and start.outcome == "failed" else "unsure"
        row.why = start.message if start else fitting.why_inconclusive[0]
    return row


def _options_in(arguments: list[str]) -> Namespace:
    """Return the options that bear on a comparison. The check's own run has refused any bad value."""
    parser = ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("-m", dest="arch", type=lambda markers: parse_selection(markers)[0])
    parser.add_argument("--tq-device", default="auto")
    parser.add_argument("--tq-gpu-memory", type=float)
    for name in ("--tq-text", "--tq-floors"):
        parser.add_argument(name, type=lambda text: Path(text).expanduser())
    return parser.parse_known_args(arguments)[0]


def _gpu_bytes(options: Namespace, gpu: Gpu | None) -> int | None:
    if options.tq_gpu_memory:
        return int(options.tq_gpu_memory * GIB)
    return gpu.total_bytes if gpu else options.arch and architecture(options.arch).memory_gib * GIB


def _llama_row(kind: CacheType, recipe: Recipe, model: DeployedModel, gpu_bytes: int | None) -> CacheRow:
    """Count the cache from the model's shape, as if each attention layer kept the whole context."""
    if problems := [text for level, text in recipe.engine.lint(recipe) if level == "problem"]:
        return CacheRow(kind.name, kind.flags, "no", problems[0])
    text = text_config(model.config)
    row_bytes = sum(max(ggml_row_bytes()[str(recipe.flags.value(flag))]) for flag in (KEYS, VALUES))
    token_bytes = model.attention_layers * model.kv_heads * model.head_dim * row_bytes // GGML_ROW_ELEMENTS
    row = CacheRow(kind.name, kind.flags, "unsure", "it was not started with its own model", token_bytes)
    if model.weights and gpu_bytes and token_bytes:
        room = recipe.settings.gpus * (gpu_bytes - DRIVER_BYTES - LLAMA_WORKING_BYTES)
        tokens = max(int(room - sum(model.weights)) // token_bytes // 1024 * 1024, 0)
        row.longest_context = min(tokens, text.get("max_position_embeddings", tokens))
    return row


def _add_costs(
    rows: list[CacheRow], inputs: DeploymentInputs, options: Namespace, gpu: Gpu | None, folder: Path | None
) -> str:
    """Serve the real model with each type that may fit, and say how that was done, or why it was not."""
    assert inputs.model
    recipe, engine = inputs.recipe, inputs.recipe.engine
    not_measured = "Quality and speed were not measured, since"
    if not gpu and (options.arch or engine.asks_for_a_gpu(recipe)):
        return f"{not_measured} that takes the server's GPU."
    if not inputs.model.files:
        return f"{not_measured} the model's weights are not on this machine."
    usable = [row for row in rows if row.token_bytes and row.longest_context != 0]
    if not usable or usable[0] is not rows[0]:
        return f"{not_measured} the unquantized control does not fit."
    context = min(filter(None, [LONGEST_CONTEXT, recipe.settings.context, rows[0].longest_context]))
    real = replace(recipe.without_flags(engine.reaches_outside), model=str(inputs.model.files))
    real = applied(real, engine.with_limits(Limits(context)))
    changes = {kind.name: change for kind, change in cache_changes(recipe).items()}
    recipes = [replace(changes[row.name].apply(real), name=row.name.replace("/", "-")) for row in usable]
    floors = Floors.of(options.tq_floors and read_floors(options.tq_floors), DEFAULT_ARCH)
    bench = Bench(gpu, load_text(options.tq_text), floors.perplexity_loss)
    try:
        with TemporaryDirectory(prefix="tqconf-logs-") as temporary:
            used, costs = bench.measure(recipes, folder / "logs" if folder else Path(temporary))
    except (Violation, Refused, HarnessError) as failure:
        return f"{not_measured} the unquantized control failed: {failure}"
    for row, cost in zip(usable, costs, strict=True):
        row.cost = cost
        if row.starts == "unsure" and cost.kl is not None and context == recipe.settings.context:
            row.starts, row.why = "yes", ""
    shallow, deep = (Decoding(depth, 1).sizes(used)[0] for depth in ("shallow", "deep"))
    where = f"on {gpu.name}" if gpu else "on the CPU"
    return f"Measured {where}, at decode steps. The speeds are after about {shallow:,} and {deep:,} tokens. {MEANING}"


def _holds(row: CacheRow, context: int | None) -> bool:
    return row.starts == "yes" if row.longest_context is None else row.longest_context >= (context or 1)


def _ranked(rows: list[CacheRow], context: int | None) -> list[CacheRow]:
    """Return the usable types: the finest first of those that hold the context, and then the longest first."""
    usable = [row for row in rows if not (row.cost and row.cost.is_unusable)]
    shorter = [row for row in usable if row.longest_context and not _holds(row, context)]
    shorter.sort(key=lambda row: -(row.longest_context or 0))
    return [row for row in usable if _holds(row, context)] + shorter


def _reason(row: CacheRow, context: int | None) -> str:
    if context is None:
        return "it is the finest type that fits"
    if _holds(row, context):
        return f"it is the finest usable type that holds your context of {context:,} tokens"
    return f"no usable type holds your context of {context:,} tokens, and this one holds the most"


def _recommend(
    inputs: DeploymentInputs,
    rows: list[CacheRow],
    limits: dict[str, Variant],
    context: int | None,
    arguments: list[str],
) -> str:
    """Name the best type with which no case fails. `limits` has the further changes that each type needs to fit."""
    changes = {kind.name: (kind, change) for kind, change in cache_changes(inputs.recipe).items()}
    passed_over: list[str] = []
    for row in _ranked(rows, context)[:MOST_TRIED]:
        kind, change = changes[row.name]
        variant = (change, *limits.get(row.name, ()))
        advice = f"Take {' '.join(one.name for one in variant)}: {'; '.join([_reason(row, context), *passed_over])}."
        if not kind.is_quantized:
            return advice
        results = judge(f"verifying {row.name}", arguments, [variant])[variant]
        if results.failures:
            passed_over.append(f"{row.name} fails with {', '.join(sorted({one.cause for one in results.failures}))}")
            continue
        has_kernels = inputs.recipe.launch or row.name in PRESETS or results.shows_quantization
        still_open = [*results.why_inconclusive[:1], *([] if has_kernels else ["only a GPU can test its kernels"])]
        evidence = [f"{counted(results.passed, 'case')} passed with it", *(f"Still open: {one}" for one in still_open)]
        return " ".join([advice, *(f"{sentence.rstrip('.')}." for sentence in evidence)])
    return f"No type can be recommended: {'; '.join(passed_over) or 'none is known to fit'}."


def compare_cache_types(inputs: DeploymentInputs, arguments: list[str], folder: Path | None) -> CacheComparison:
    assert inputs.model
    recipe, options = inputs.recipe, _options_in(arguments)
    gpu = next(iter(choose_gpus(device_for(recipe, options.tq_device, options.arch), options.arch)), None)
    changes = cache_changes(recipe)
    context = recipe.settings.context
    if recipe.launch:
        gpu_bytes = _gpu_bytes(options, gpu)
        rows = [_llama_row(kind, change.apply(recipe), inputs.model, gpu_bytes) for kind, change in changes.items()]
        limits = {row.name: Limits(row.longest_context or 0) for row in rows}
    else:
        judged = judge("planning each type", arguments, [(one,) for one in changes.values()], marked=FITTING_CASES)
        planned = {kind: judged[change,] for kind, change in changes.items()}
        rows = [_planned_row(kind, fitting) for kind, fitting in planned.items()]
        context = fit_figure([result for one in planned.values() for result in one.results], FitFact.CONTEXT)
        limits = {
            kind.name: safe_limits(one.results) or Limits() for kind, one in planned.items() if not one.all_passed
        }
    further = {name: recipe.engine.with_limits(one.for_a_context(context or 0)) for name, one in limits.items()}
    how_measured = _add_costs(rows, inputs, options, gpu, folder)
    if not any(row.cost for row in rows):
        losses = [f"{kind.name} {kind.small_model_loss:.1%}" for kind in changes if kind.small_model_loss]
        how_measured += f" On another model, SmolLM2-135M, perplexity rose by: {', '.join(losses)}."
    return CacheComparison(rows, _recommend(inputs, rows, further, context, arguments), how_measured)
