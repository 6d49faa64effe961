"""From a model directory to answers: following its versions, recommending, and HTTP."""
