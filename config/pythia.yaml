# A language model through its training, from revisions on the hub.
runs:
  pythia:
    model:
      hf: EleutherAI/pythia-70m
      revisions: [step0, step64, step512, step1000, step4000, step16000, step64000, step143000]
    data: {texts: texts.txt, max_tokens: 128}  # your texts, one per line
    metrics: [cka, svcca, twonn, spectrum, stability]
