"""The task instances, by the name that runs and predictors store."""

from spatialcontext.tasks.detection.task import DetectionTask
from spatialcontext.tasks.frame_labels.task import FrameLabelTask
from spatialcontext.tasks.interface import Task
from spatialcontext.tasks.presence.task import PresenceTask

DETECTION = DetectionTask()
PRESENCE = PresenceTask()
FRAME_LABELS = FrameLabelTask()
# The order matters: a task can evaluate the predictions of an earlier one, as presence does with a detector's best box.
TASKS: dict[str, Task] = {task.name: task for task in (DETECTION, PRESENCE, FRAME_LABELS)}
