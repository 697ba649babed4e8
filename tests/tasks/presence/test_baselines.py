import pytest
import torch

from spatialcontext.data.loading import load_annotated_dataset
from spatialcontext.tasks.presence.baselines import CoOpTrainingModule, select_inlier_prompts
from spatialcontext.tasks.presence.context import assign_primary_organs
from spatialcontext.tasks.presence.encoders import load_encoders
from spatialcontext.tasks.presence.features import FeatureExtractor
from spatialcontext.training.loop import sample_batch


def test_biomedcoop_trains_only_context(tmp_path, phantom, models):
    dataset = load_annotated_dataset(phantom)
    assign_primary_organs(dataset, [], None)
    features = FeatureExtractor(load_encoders(models["clip"], None), None, dataset, tmp_path)
    features.encode_frames(dataset.frames, torch.device("cpu"))
    module = CoOpTrainingModule(features, dataset.frames, torch.device("cpu"))
    assert module.ensemble_embeddings.shape[:2] == (50, 3)
    assert len(module.model.context) == 4
    initial_prompts = [f"a photo of a {name}." for name in dataset.classes]
    torch.testing.assert_close(module.model(), features.encode_prompts(initial_prompts))

    optimizer = torch.optim.Adam(module.get_parameter_groups(), 0.01)
    batch = sample_batch(0, frame_count=30, batch_size=30, seed=0)
    initial_loss = module.compute_loss(module.model, batch)
    for _ in range(15):
        optimizer.zero_grad()
        module.compute_loss(module.model, batch).backward()
        optimizer.step()
    assert module.compute_loss(module.model, batch) < initial_loss
    assert all(parameter.grad is None for parameter in features.model.parameters())


@pytest.mark.parametrize(("scores", "expected"), [([1.0] * 4, [True] * 4), ([1.0] * 4 + [9], [True] * 4 + [False])])
def test_select_inlier_prompts(scores, expected):
    assert select_inlier_prompts(torch.tensor(scores)).tolist() == expected
