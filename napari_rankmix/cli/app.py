"""The entry point of the `rankmix` command, and its table of subcommands."""

import gc
import sys
from collections.abc import Callable

import typer

from napari_rankmix.cli import cohorts, exports, imports, projects, training
from napari_rankmix.cli.terminal import print_lines
from napari_rankmix.domain.errors import Cancelled, RankmixError, format_error

COMMANDS: dict[str, Callable[..., None]] = {
    "demo": projects.run_demo,
    "init": projects.initialize_project,
    "run": training.run_pipeline,
    "target": cohorts.manage_targets,
    "withdraw": cohorts.withdraw_slides,
    "embed": training.embed_slides,
    "train": training.train_models,
    "ensemble": training.train_ensemble,
    "predict": training.predict_slides,
    "review": projects.open_review_window,
    "export": exports.export_results,
    "qc": training.assess_quality,
    "compare": training.compare_methods,
    "study": training.run_study,
    "report": exports.write_report,
    "pretrain": training.pretrain_encoder,
    "status": projects.show_status,
    "jobs": projects.manage_jobs,
    "relink": projects.relink_slides,
    "tissue": projects.set_tissue_rule,
    "storage": projects.manage_storage,
    "slurm": projects.configure_slurm,
    "encoders": training.list_encoders,
}
"""By command name, in the order of `--help`. Each function's docstring is its help text."""

app = typer.Typer(
    help="Review whole-slide heatmaps and retrain on the reviews. A research tool, not for diagnosis.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for name, command in COMMANDS.items():
    app.command(name)(command)
app.add_typer(imports.import_app, name="import")


def main() -> None:
    """Run the command in `sys.argv`. Exit with 1 on an error, 2 on a usage error and 130 on cancellation."""
    gc.freeze()  # Garbage collection over the imported modules would take a tenth of a short command's run time.
    try:
        sys.exit(app(standalone_mode=False))
    except (RankmixError, OSError) as error:
        print_lines([format_error(error)], err=True)
        sys.exit(1)
    except Cancelled, typer.Abort:
        print_lines(["Cancelled. What was finished is kept, and the same command goes on from there."], err=True)
        sys.exit(130)
    except typer.TyperException as error:
        message = error.format_message()
        typer.echo(message if "Usage:" in message else f"{' '.join(message.split())} See --help.", err=True)
        sys.exit(2)
