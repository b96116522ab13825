"""Monte Carlo for nonhomogeneous Markov chains, after Alquier, Doukhan and Fan (arXiv:1808.08811)."""

import time

lazy from markovbounds_jax.arguments import InputError, NonFiniteError
lazy from markovbounds_jax.bounds import envelopes
lazy from markovbounds_jax.bounds.base import Bound, Minimum, NotApplicable, TailBound
lazy from markovbounds_jax.bounds.bernstein import Bernstein, Cramer
lazy from markovbounds_jax.bounds.catalogue import applicable_bounds
lazy from markovbounds_jax.bounds.contraction import K_t, V_n, V_n_range
lazy from markovbounds_jax.bounds.mcdiarmid import McDiarmid, ell, ell_star
lazy from markovbounds_jax.bounds.noise_constants import Envelope
lazy from markovbounds_jax.bounds.risk.covering import log_covering
lazy from markovbounds_jax.bounds.risk.excess import excess_risk, period_selection
lazy from markovbounds_jax.bounds.risk.iid import (
    finite_class,
    iid_bernstein,
    iid_deviation,
    model_selection,
    parametric_class,
)
lazy from markovbounds_jax.bounds.risk.paper import (
    empirical_risk_bound,
    paper_excess_risk,
    paper_selection,
    period_gap,
    risk_deviation,
    theorem_constants,
)
lazy from markovbounds_jax.bounds.risk.problem import PredictorClass, RiskProblem
lazy from markovbounds_jax.bounds.risk.result import RiskBound, SampleTooSmall, sample_size
lazy from markovbounds_jax.bounds.step_constants import StepConstants
lazy from markovbounds_jax.certified.bound import CertifiedBound
lazy from markovbounds_jax.chains.base import AdditiveChain, Chain
lazy from markovbounds_jax.chains.draws import Draws
lazy from markovbounds_jax.chains.linear import PeriodicAR, TimeVaryingAR
lazy from markovbounds_jax.chains.maps import Autoregression, IteratedMap
lazy from markovbounds_jax.chains.noise.base import Noise
lazy from markovbounds_jax.chains.noise.empirical import Empirical
lazy from markovbounds_jax.chains.noise.joint import Joint
lazy from markovbounds_jax.chains.noise.laws import (
    Cube,
    Gaussian,
    Independent,
    Laplace,
    Rademacher,
    Shifted,
    Uniform,
    VectorGaussian,
)
lazy from markovbounds_jax.chains.noise.tabulated import Beta, Gamma, StudentT, TruncatedNormal
lazy from markovbounds_jax.chains.scan import paths
lazy from markovbounds_jax.engine.simulation import simulate
lazy from markovbounds_jax.estimators.experiment import run_estimator_study
lazy from markovbounds_jax.estimators.periodic import PeriodicEstimator
lazy from markovbounds_jax.estimators.result import EstimatorStudy
lazy from markovbounds_jax.finite.chain import FiniteChain
lazy from markovbounds_jax.finite.reward import StateReward
lazy from markovbounds_jax.functionals.base import AdditiveFunctional, Functional, RunningFunctional, functional_values
lazy from markovbounds_jax.functionals.empirical_risk import EmpiricalRisk
lazy from markovbounds_jax.functionals.standard import Additive, Last, Max, PathFunctional, Sum, SumAbs
lazy from markovbounds_jax.functionals.statistics import (
    Coordinate,
    LaggedProduct,
    LastDistance,
    Mean,
    MeanDistance,
    SumOfSquares,
)
lazy from markovbounds_jax.learning.fitting.confidence import ConfidenceSet
lazy from markovbounds_jax.learning.fitting.fits import PeriodFits, fit_periods
lazy from markovbounds_jax.learning.fitting.periodic_fit import PeriodicFit
lazy from markovbounds_jax.learning.fitting.risks import risk_curve
lazy from markovbounds_jax.learning.period_study.experiment import period_study
lazy from markovbounds_jax.learning.period_study.result import PeriodStudy
lazy from markovbounds_jax.learning.predictors import Linear, LipschitzNetwork, Parametric, Predictor, Trainable
lazy from markovbounds_jax.learning.rules.base import (
    BIC,
    CrossValidation,
    Penalty,
    RobustBIC,
    Rule,
    SlopeHeuristic,
    TheoremPenalty,
)
lazy from markovbounds_jax.learning.rules.hull import SlopeChoice, slope_heuristic
lazy from markovbounds_jax.learning.selection import PeriodChoice, select_period
lazy from markovbounds_jax.losses import AbsoluteLoss, CustomLoss, HuberLoss, Loss, QuantileLoss, SquaredLoss
lazy from markovbounds_jax.models.arma import ARMA
lazy from markovbounds_jax.models.garch import GARCH
lazy from markovbounds_jax.models.gradient import SGD, Langevin
lazy from markovbounds_jax.models.multiplicative import ARCH, RandomCoefficientAR
lazy from markovbounds_jax.models.poisson import PoissonAR
lazy from markovbounds_jax.models.switching import MarkovSwitchingAR
lazy from markovbounds_jax.reporting.latex import format_latex
lazy from markovbounds_jax.series.fit import fit_series
lazy from markovbounds_jax.series.reading.read import TimeSeries, read_series
lazy from markovbounds_jax.series.result import SeriesFit
lazy from markovbounds_jax.studies.definition.study import Study
lazy from markovbounds_jax.studies.execution.estimate import estimate_study
lazy from markovbounds_jax.studies.execution.run import run_study
lazy from markovbounds_jax.studies.report.page import write_report
lazy from markovbounds_jax.studies.results import StudyResults, load_study
lazy from markovbounds_jax.validation.bound_family import BoundContext, BoundFamily
lazy from markovbounds_jax.validation.certified_bounds import compute_certified_bound
lazy from markovbounds_jax.validation.excess_risk.experiment import excess_risk_study
lazy from markovbounds_jax.validation.excess_risk.result import ExcessStudy
lazy from markovbounds_jax.validation.excess_risk.risk_bounds import RiskBounds, risk_bounds, validate_risk
lazy from markovbounds_jax.validation.increments.experiment import martingale_increments
lazy from markovbounds_jax.validation.increments.result import Increments
lazy from markovbounds_jax.validation.probed_bounds import bounds_for, step_constants
lazy from markovbounds_jax.validation.probes import ConstantError
lazy from markovbounds_jax.validation.tails.exact import exact_tail
lazy from markovbounds_jax.validation.tails.experiment import validate
lazy from markovbounds_jax.validation.tails.rare_tails import rare_tails
lazy from markovbounds_jax.validation.tails.result import Validation
lazy from markovbounds_jax.validation.time_average import compute_mean_interval, compute_required_length

__all__ = [
    "ARCH",
    "ARMA",
    "BIC",
    "GARCH",
    "SGD",
    "AbsoluteLoss",
    "Additive",
    "AdditiveChain",
    "AdditiveFunctional",
    "Autoregression",
    "Bernstein",
    "Beta",
    "Bound",
    "BoundContext",
    "BoundFamily",
    "CertifiedBound",
    "Chain",
    "ConfidenceSet",
    "ConstantError",
    "Coordinate",
    "Cramer",
    "CrossValidation",
    "Cube",
    "CustomLoss",
    "Draws",
    "Empirical",
    "EmpiricalRisk",
    "Envelope",
    "EstimatorStudy",
    "ExcessStudy",
    "FiniteChain",
    "Functional",
    "Gamma",
    "Gaussian",
    "HuberLoss",
    "Increments",
    "Independent",
    "InputError",
    "IteratedMap",
    "Joint",
    "K_t",
    "LaggedProduct",
    "Langevin",
    "Laplace",
    "Last",
    "LastDistance",
    "Linear",
    "LipschitzNetwork",
    "Loss",
    "MarkovSwitchingAR",
    "Max",
    "McDiarmid",
    "Mean",
    "MeanDistance",
    "Minimum",
    "Noise",
    "NonFiniteError",
    "NotApplicable",
    "Parametric",
    "PathFunctional",
    "Penalty",
    "PeriodChoice",
    "PeriodFits",
    "PeriodStudy",
    "PeriodicAR",
    "PeriodicEstimator",
    "PeriodicFit",
    "PoissonAR",
    "Predictor",
    "PredictorClass",
    "QuantileLoss",
    "Rademacher",
    "RandomCoefficientAR",
    "RiskBound",
    "RiskBounds",
    "RiskProblem",
    "RobustBIC",
    "Rule",
    "RunningFunctional",
    "SampleTooSmall",
    "SeriesFit",
    "Shifted",
    "SlopeChoice",
    "SlopeHeuristic",
    "SquaredLoss",
    "StateReward",
    "StepConstants",
    "StudentT",
    "Study",
    "StudyResults",
    "Sum",
    "SumAbs",
    "SumOfSquares",
    "TailBound",
    "TheoremPenalty",
    "TimeSeries",
    "TimeVaryingAR",
    "Trainable",
    "TruncatedNormal",
    "Uniform",
    "V_n",
    "V_n_range",
    "Validation",
    "VectorGaussian",
    "applicable_bounds",
    "bounds_for",
    "compute_certified_bound",
    "compute_mean_interval",
    "compute_required_length",
    "ell",
    "ell_star",
    "empirical_risk_bound",
    "envelopes",
    "estimate_study",
    "exact_tail",
    "excess_risk",
    "excess_risk_study",
    "finite_class",
    "fit_periods",
    "fit_series",
    "format_latex",
    "functional_values",
    "iid_bernstein",
    "iid_deviation",
    "load_study",
    "log_covering",
    "martingale_increments",
    "model_selection",
    "paper_excess_risk",
    "paper_selection",
    "parametric_class",
    "paths",
    "period_gap",
    "period_selection",
    "period_study",
    "rare_tails",
    "read_series",
    "risk_bounds",
    "risk_curve",
    "risk_deviation",
    "run_estimator_study",
    "run_study",
    "sample_size",
    "select_period",
    "simulate",
    "slope_heuristic",
    "step_constants",
    "theorem_constants",
    "validate",
    "validate_risk",
    "write_report",
]

_IMPORT_TIME = time.time()  # a source file that is modified later may differ from the loaded code
