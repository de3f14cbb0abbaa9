"""Enrol (PUT /NAME), remove (DELETE /NAME) and search (POST /): python service.py MODEL GALLERY.npz PORT"""

import io
import sys

from flask import Flask, request
from PIL import Image, UnidentifiedImageError

import plsc

gallery, app = plsc.Gallery.load(sys.argv[2], plsc.load(sys.argv[1]), missing_ok=True), Flask(__name__)


@app.post("/")
@app.route("/<name>", methods=["PUT", "DELETE"])
def serve(name: str = "") -> tuple[list | dict, int]:
    try:
        photos = [] if request.method == "DELETE" else [Image.open(io.BytesIO(request.get_data()))]
        if not name:
            return [match._asdict() for match in gallery.search(photos, top_k=3)[0]], 200
        gallery.add(name, photos) if photos else gallery.remove(name)
    except (plsc.UserError, UnidentifiedImageError) as error:
        return {"error": str(error)}, 400
    gallery.save(sys.argv[2])
    return gallery.identities, 200


app.run("127.0.0.1", int(sys.argv[3]))
