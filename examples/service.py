"""Enrol (PUT /NAME), remove (DELETE /NAME) and search (POST /): python service.py MODEL GALLERY.npz PORT"""

import sys

from flask import Flask, request

import plsc

app = Flask(__name__)
app.register_error_handler(plsc.UserError, lambda error: ({"error": str(error)}, 400))
gallery = plsc.Gallery.load(sys.argv[2], plsc.load(sys.argv[1]), missing_ok=True)


@app.post("/")
def search() -> list[dict]:
    (matches,) = gallery.search([request.get_data()], top_k=3)
    if not matches:
        raise plsc.UserError(matches.problem or "nobody is enrolled")
    return [match._asdict() for match in matches]


@app.route("/<name>", methods=["PUT", "DELETE"])
def edit(name: str) -> list[str]:
    if request.method == "PUT":
        gallery.add(name, [request.get_data()])
    else:
        gallery.remove(name)
    gallery.save(sys.argv[2])
    return gallery.identities


app.run("127.0.0.1", int(sys.argv[3]))
