"""What is due after a step. The run's last step always logs, evaluates and saves."""

from accel_train.training.state import RunState


def log(state: RunState) -> bool:
    return _every(state.config.log_every, state) or _is_last(state)


def evaluation(state: RunState) -> bool:
    return bool(state.job.val_sets) and (_every(state.config.eval_every, state) or _is_last(state))


def save(state: RunState) -> bool:
    return _every(state.config.save_every, state) or _every(state.config.keep_every, state) or state.is_best


def _every(interval: int | None, state: RunState) -> bool:
    return interval is not None and state.step % interval == 0


def _is_last(state: RunState) -> bool:
    return state.step == state.setup.total_steps
