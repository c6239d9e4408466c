"""The training loop. Every host runs it, and they all decide alike."""

from lm.training.control.trainer import Trainer
from lm.training.step import train_step


def train_loop(trainer: Trainer) -> None:
    """Runs the steps that are left, and leaves the one that it reaches saved and validated."""
    # A `ParallelStep`: `train_step` with its context bound, under jax.pmap or on a mesh.
    parallel_step = trainer.compile(train_step)

    with trainer.running() as control:  # In here, Ctrl-C and SIGTERM wait for a save.
        for step, batch in trainer.batches():
            # This returns at once, and the devices work on. A host's request to stop or to save
            # rides through the step, so that all hosts hear of it with no round trip of their own.
            state, metrics, requests = parallel_step(trainer.state, batch, step, control.request())
            trainer.advance(step, state, metrics)

            saves, evaluates = trainer.save_is_due(), trainer.eval_is_due()
            flags = control.decide(requests, is_pausing=saves or evaluates)
            if saves or evaluates or any(flags):
                with trainer.paused():
                    if saves or any(flags):  # First, so that no evaluation can lose a step.
                        trainer.save()
                    if not flags.stop_signal:
                        trainer.run_evals()
            if flags.stop_signal or trainer.early_stopping.stopped:
                break
