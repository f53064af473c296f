"""Each example beats its trivial baseline."""

from helpers import realdata

from examples import embedding, recommender


def test_an_embedding_of_made_up_characters():
    pixels, learnt = embedding.run(*embedding.scribbles(60), epochs=2)
    assert learnt > pixels + 0.1


def test_an_embedding_of_omniglot():
    pixels, learnt = embedding.run(*embedding.omniglot(realdata().omniglot()), epochs=3)
    assert learnt > pixels + 0.1


def test_a_recommender_of_made_up_items():
    popular, learnt = recommender.run(*recommender.made_up_ratings(500, 500, 40), epochs=12)
    assert learnt > 1.5 * popular
