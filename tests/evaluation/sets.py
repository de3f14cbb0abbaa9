"""Small identification and IJB sets, in the layouts that users have."""

import numpy as np

from tests.evaluation import direct

LANDMARKS = np.array(
    [[38.2946, 51.6963], [73.5318, 51.5014], [56.0252, 71.7366], [41.5493, 92.3655], [70.7299, 92.2041]]
)


def write_identification(folder):
    """20 people with one or two gallery images; every other person has two probes."""
    gallery = {}
    probes = []
    for person, views in enumerate(direct.noisy_views(20, 4, 8)):
        name = f"person{person}"
        enrolled = range(1 + person % 3 // 2)
        gallery[name] = [direct.save_image(folder / f"gallery/{name}/{v}.png", views[v]) for v in enrolled]
        if person % 2:
            probes += [(name, direct.save_image(folder / f"probe/{name}/{v}.png", views[v])) for v in (2, 3)]
    return gallery, probes


def write_ijb(root, prefix="ijbc"):
    """Six people with three templates each. Ids are sparse, rows are shuffled, and media ids recur."""
    random = np.random.default_rng(0)
    looks = random.integers(0, 256, (6, 5, 5, 3))
    templates = {int(t): index % 6 for index, t in enumerate(random.choice(10**6, 18, replace=False))}
    members = [(t, media) for t in templates for media in random.integers(1, 3, random.integers(1, 5))]
    faces = []
    for number, (template, media) in enumerate(random.permutation(members).tolist(), 1):
        cells = (looks[templates[template]] + random.normal(0, 60, (5, 5, 3))).clip(0, 255).astype("uint8")
        pixels = direct.save_image(root / f"loose_crop/{number}.png", cells.repeat(14, 0).repeat(12, 1))
        turn = random.uniform(-0.3, 0.3)
        rotation = np.array([[np.cos(turn), np.sin(turn)], [-np.sin(turn), np.cos(turn)]])
        landmarks = ((LANDMARKS - 56) @ rotation * 0.6 + 30 + random.normal(0, 1, (5, 2))).round(3)
        faces.append((f"{number}.png", pixels, landmarks, round(random.uniform(0.1, 1), 3), template, media))
    pairs = [(a, b, int(templates[a] == templates[b])) for a in templates for b in templates if a < b]
    tables = {
        "name_5pts_score": [(name, *points.ravel(), score) for name, _, points, score, _, _ in faces],
        "face_tid_mid": [(name, template, media) for name, *_, template, media in faces],
        "template_pair_label": pairs,
    }
    (root / "meta").mkdir()
    for name, rows in tables.items():
        (root / f"meta/{prefix}_{name}.txt").write_text("".join(" ".join(map(str, r)) + "\n" for r in rows))
    return faces, pairs
