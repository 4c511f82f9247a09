"""Four answers for a tiny model to learn by heart."""

ANSWERS = {"sky?": "blue", "grass?": "green", "coal?": "black", "milk?": "white"}
ROWS = [{"q": question, "a": answer} for question, answer in ANSWERS.items()]
