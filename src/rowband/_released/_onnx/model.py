from rowband._api import Model

LoadedModel = Model
