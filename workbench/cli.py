"""The ``gait-workbench`` command. Each command is a thin wrapper, and imports its work only when it runs."""

import ast
import os
from pathlib import Path
from typing import Annotated, Any

import typer

import workbench as wb

app = typer.Typer(
    help="Gait recognition with VPNet and evidential rejection of strangers.",
    epilog="Where a message names a keyword such as pattern=, use the option --pattern.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)

Data = Annotated[str, typer.Argument(help="A directory, archive, video or prepared store; or demo, or demo:wild.")]
Layout = Annotated[str | None, typer.Option(help="Overrides the guess, such as casia-b.")]
Pattern = Annotated[str | None, typer.Option(help="How paths name their labels: {subject}/{view}/{take}.")]
Partition = Annotated[Path | None, typer.Option(help="OpenGait's partition JSON.")]
Segmenter = Annotated[str | None, typer.Option(help="For videos: pose (the default) or background-subtraction.")]
Split = Annotated[str, typer.Option(help="Which subjects: train, test or all.")]
Device = Annotated[str | None, typer.Option(help="Such as cpu or cuda:1. By default, the best one present.")]
Precision = Annotated[str, typer.Option(help="auto, float32, bfloat16 or float16.")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace the output if it exists.")]


def _load_walks(data: str, split: str = "all", **options: Any) -> Any:
    from workbench.core.validation import validate_choice

    validate_choice("split", split, ("train", "test", "all"))
    name, _, kind = data.partition(":")
    walks = (
        wb.data.demo(kind or "studio") if name == "demo" and not Path(data).exists() else wb.data.load(data, **options)
    )
    return walks if split == "all" else walks.split()[split == "test"]


def _validate_output(path: Path | None, overwrite: bool) -> None:
    if path is not None and path.expanduser().is_file() and not overwrite:
        raise wb.WorkbenchError(f"{path} already exists. Choose another --out, or pass --overwrite to replace it.")


def _is_main_process() -> bool:
    return os.environ.get("RANK", "0") == "0"


def _parse_setting(text: str) -> tuple[str, Any]:
    name, equals, value = text.partition("=")
    if not equals:
        raise wb.WorkbenchError(f"--set {text} has no value. Write it as --set {text}=VALUE.")
    try:
        return name, ast.literal_eval(value.capitalize() if value in ("true", "false", "none") else value)
    except (ValueError, SyntaxError):
        return name, value


@app.command()
def prepare(
    data: Data,
    out: Annotated[Path | None, typer.Option(help="A directory for the store, instead of the cache.")] = None,
    layout: Layout = None,
    pattern: Pattern = None,
    partition: Partition = None,
    segmenter: Segmenter = None,
    clean: Annotated[bool, typer.Option(help="Remove specks before alignment.")] = True,
    workers: int | None = None,
) -> None:
    """Align silhouettes or videos into a prepared store, and list what was dropped."""
    walks = _load_walks(
        data,
        out=out,
        layout=layout,
        pattern=pattern,
        partition=partition,
        segmenter=segmenter,
        clean=clean,
        workers=workers,
    )
    typer.echo(f"{walks}\n  store: {walks.path}")
    if len(dropped := walks.report.query("action == 'dropped'")):
        typer.echo(dropped[["path", "reason"]].to_string(index=False, max_rows=40))


@app.command()
def embed(
    model: Annotated[str, typer.Argument(help="starter, gei, a run, a model file or an OpenGait checkpoint.")],
    data: Data,
    out: Annotated[Path, typer.Option(help="The .nc file to write.")],
    split: Split = "all",
    layout: Layout = None,
    pattern: Pattern = None,
    partition: Partition = None,
    segmenter: Segmenter = None,
    device: Device = None,
    precision: Precision = "auto",
    overwrite: Overwrite = False,
) -> None:
    """Embed walks and save them. Under torchrun the processes share the work."""
    from workbench.core.device import resolve_device
    from workbench.core.distributed import join_processes
    from workbench.models.serialization import resolve_model

    _validate_output(out, overwrite)
    network = resolve_model(model)
    join_processes(resolve_device(device))
    walks = _load_walks(data, split, layout=layout, pattern=pattern, partition=partition, segmenter=segmenter)
    embeddings = wb.embed(network, walks, device=device, precision=precision)
    if _is_main_process():
        typer.echo(f"Wrote {len(embeddings):,} embeddings to {wb.save(embeddings, out, overwrite=overwrite)}")


@app.command()
def evaluate(
    embeddings: Annotated[Path, typer.Argument(help="Saved embeddings, or features in .npz or CSV.")],
    gallery: Annotated[
        Path | None, typer.Option(help="Enrolled embeddings, if they are in a file of their own.")
    ] = None,
    protocol: Annotated[
        str | None, typer.Option(help="Such as casia-b or general; by default, that of the data.")
    ] = None,
    partition: Partition = None,
    out: Annotated[Path | None, typer.Option(help="Write the scores (.nc), or their table (.csv or .tex).")] = None,
    device: Device = None,
    overwrite: Overwrite = False,
) -> None:
    """Score embeddings under their data set's protocol."""
    _validate_output(out, overwrite)
    enrolled = wb.load(gallery) if gallery else None
    scores = wb.evaluate(wb.load(embeddings, partition=partition), gallery=enrolled, protocol=protocol, device=device)
    table = wb.table(scores)
    typer.echo(repr(table))
    if out:
        wb.save(table if out.suffix in (".csv", ".tex") else scores, out, overwrite=overwrite)


@app.command()
def train(
    data: Annotated[str, typer.Argument(help="As for prepare; or synthetic, for new subjects in every batch.")],
    out: Annotated[Path, typer.Option(help="The run's directory. Repeat the command to resume it.")],
    model: Annotated[str, typer.Option(help="A preset, or a model to fine-tune.")] = "vpnet-nano",
    recipe: Annotated[str | None, typer.Option(help="Such as quick, fine-tune or casia-b.")] = None,
    steps: int | None = None,
    seed: int = 0,
    settings: Annotated[list[str] | None, typer.Option("--set", help="Any other setting: --set batch=8,4.")] = None,
    split: Split = "train",
    layout: Layout = None,
    pattern: Pattern = None,
    partition: Partition = None,
    segmenter: Segmenter = None,
    device: Device = None,
    precision: Precision = "auto",
    activation_checkpointing: bool = False,
) -> None:
    """Train a model. For several GPUs: torchrun --nproc-per-node 4 -m workbench train ..."""
    changes: dict[str, Any] = dict(map(_parse_setting, settings or [])) | ({} if steps is None else {"steps": steps})
    options: dict[str, Any] = {"recipe": recipe, "out": out, "seed": seed, "device": device}
    options |= {"precision": precision, "activation_checkpointing": activation_checkpointing}
    if data == "synthetic" and not Path(data).exists():
        walks = wb.data.Population()
    else:
        walks = _load_walks(data, split, layout=layout, pattern=pattern, partition=partition, segmenter=segmenter)
    run = wb.train(walks, model, **options | changes)
    if _is_main_process():
        typer.echo(run)
    raise typer.Exit(0 if run.state == "finished" else 1)


@app.command(context_settings={"allow_extra_args": True, "ignore_unknown_options": True})
def lab(
    context: typer.Context,
    folder: Annotated[Path, typer.Option(help="Where your copies of the notebooks live.")] = Path("gait-notebooks"),
) -> None:
    """Copy the notebooks to --folder, never over your edits, and open JupyterLab. Other options go to it."""
    from workbench.classroom import launch_lab

    raise typer.Exit(launch_lab(folder, context.args))


@app.command()
def check() -> None:
    """Prepare this machine for a class: report the device, fill the caches and try a figure export."""
    from workbench.classroom import run_checks

    results = []
    for passed, line in run_checks():
        typer.echo(f"{'ok     ' if passed else 'PROBLEM'} {line}")
        results.append(passed)
    raise typer.Exit(0 if all(results) else 1)


def main() -> None:
    try:
        app(prog_name="gait-workbench")
    except wb.WorkbenchError as error:
        raise SystemExit(f"Error: {error}") from None
