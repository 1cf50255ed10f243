"""A scikit-learn classifier of your own. From the repository's root:

epitool train --model examples.random_forest:create_classifier --features epw
"""

from sklearn.ensemble import RandomForestClassifier
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline


def create_classifier():
    # An absent feature is NaN. epitool sets random_state from --seed.
    return make_pipeline(
        SimpleImputer(keep_empty_features=True),
        RandomForestClassifier(n_estimators=50, min_samples_leaf=5),
    )
