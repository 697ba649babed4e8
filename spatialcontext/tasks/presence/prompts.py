"""Prompt ensembles for BiomedCoOp. A language model wrote them, since the SpatialContext paper gives none."""

from itertools import product

_TEMPLATES = (
    "A laparoscopic image showing the {name}.",
    "An intraoperative endoscopic view of the {name}.",
    "A frame of surgical video in which the {name} is visible.",
    "The {name}, seen during minimally invasive surgery.",
    "The {name}, exposed in the operative field.",
)
_CONDITIONS = (
    "",
    " It is close to the camera.",
    " It lies at the edge of the view.",
    " An instrument partly hides it.",
    " Its wet surface reflects the light.",
)
_APPEARANCES = {
    "abdominal wall": "a smooth, concave, pink surface lined with peritoneum and fine vessels",
    "colon": "a wide, pale loop of bowel with pouches, a lengthwise band and fatty tags",
    "inferior mesenteric artery": "a firm, pale, tubular vessel that runs through yellow mesenteric fat",
    "intestinal veins": "thin-walled, bluish vessels within the mesentery",
    "liver": "a large, smooth, reddish-brown organ with a sharp edge",
    "pancreas": "a soft, lobulated, pale yellow gland behind the stomach",
    "small intestine": "smooth, pink, narrow loops of bowel",
    "spleen": "a smooth, dark purple organ in the upper left abdomen",
    "stomach": "a broad, pale pink, muscular organ with vessels along its curves",
    "ureter": "a thin, whitish tube under the peritoneum, with fine vessels on its surface",
    "vesicular glands": "pale, lobulated glands behind the bladder",
    "gallbladder": "a pear-shaped, greenish or whitish sac under the liver",
    "cystic duct": "a short, whitish tube that leaves the neck of the gallbladder",
    "cystic artery": "a thin, reddish vessel that runs to the gallbladder beside its duct",
    "cystic plate": "a pale, fibrous layer of the liver bed, bared as the gallbladder is lifted",
    "calot triangle": "a cleared window between the cystic duct, the hepatic duct and the liver",
    "tool": "a rigid metal or insulated shaft that ends in jaws or a hook",
}


def build_prompt_ensemble(class_name: str) -> list[str]:
    """Return 50 prompts, as many as BiomedCoOp uses. A class without a listed appearance is described by name only."""
    name = class_name.replace("_", " ").lower()
    appearance = f" It appears as {_APPEARANCES[name]}." if name in _APPEARANCES else ""
    details = (" The tissue around it is in view.", appearance)
    combinations = product(_TEMPLATES, details, _CONDITIONS)
    return [template.format(name=name) + detail + condition for template, detail, condition in combinations]
