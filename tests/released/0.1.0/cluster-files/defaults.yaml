model: org/model
