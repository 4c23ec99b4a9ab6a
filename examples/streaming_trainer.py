"""A mixin that makes a Hugging Face or TRL trainer read its batches from a StreamingDataLoader."""

from accelerate.utils import recursively_apply
from transformers import TrainerCallback, TrainerState
from transformers.trainer_callback import ExportableState


class LoaderState(TrainerCallback, ExportableState):
    """Stores the loader's state in each checkpoint's trainer_state.json."""

    def __init__(self, loader):
        self.loader = loader

    def state(self):
        """Return the state to store. The Trainer calls this for each checkpoint."""
        return self.loader.state_dict()


class Streaming:
    """List it first among a trainer's base classes. The loaders do the sharding and resuming.

    Args:
        loader: The loader for training.
        eval_loader: The loader for evaluation. It needs `pad_last=True`, since the Trainer gathers batches
            of equal size.
    """

    def __init__(self, *args, loader, eval_loader=None, callbacks=(), **options):
        super().__init__(*args, callbacks=[*callbacks, LoaderState(loader)], **options)
        self.loader = loader
        self.eval_loader = eval_loader

    def get_train_dataloader(self):
        """Return the training loader, without Accelerate's sharding."""
        return self.loader

    def get_resumed_dataloader(self, dataloader, num_batches):
        """Skip no batches, since `train` has restored the loader's position."""
        return dataloader

    def train(self, checkpoint=None):
        """Train from the start, or resume from the directory `checkpoint`."""
        if checkpoint:
            trainer_state = TrainerState.load_from_json(f"{checkpoint}/trainer_state.json")
            self.loader.load_state_dict(trainer_state.stateful_callbacks["LoaderState"])
        return super().train(resume_from_checkpoint=checkpoint)

    def get_eval_dataloader(self, eval_dataset=None):
        """Return the evaluation loader."""
        return self.eval_loader

    def prediction_step(self, model, inputs, *args, **options):
        """Exclude the rows that pad the last batch from the loss and the metrics."""
        is_valid = inputs.pop("__valid__")
        inputs["labels"][~is_valid] = -100
        gathered_is_valid = self.accelerator.gather(is_valid.to(self.accelerator.device))

        def gather_valid_rows(tensors):
            gathered = self.accelerator.gather(tensors)
            return recursively_apply(lambda tensor: tensor[gathered_is_valid], gathered)

        self.gather_function = gather_valid_rows
        return super().prediction_step(model, inputs, *args, **options)
