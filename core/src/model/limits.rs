//! Every limit on size and time. `docs/limits.md` lists them for users.

use super::{Capacity, Mib, MilliCpus, Priority, Span};

pub const NAME_BYTES: usize = 128;
pub const UUID_BYTES: usize = 64;
pub const MODELS_PER_REQUEST: usize = 32;

pub const NODES: usize = 100_000;
pub const GPUS_PER_NODE: u32 = 64;
pub const GPU_MEMORY: Mib = Mib(16 << 20);
pub const NODE_MEMORY: Mib = Mib(1 << 30);
pub const NODE_CPUS: MilliCpus = MilliCpus(100_000_000);

/// Admins may go beyond it by the reserve.
pub const LIVE_LEASES: usize = 2_000_000;
pub const ADMIN_LEASES: usize = 100_000;
pub const NODES_PER_LEASE: u32 = 2_048;
pub const GPUS_PER_LEASE: u32 = 16_384;
pub const PRIORITY: Priority = 1_000_000;
/// The names in one `--node` or `--exclude`.
pub const LISTED_NODES: usize = 4_096;
/// Of one `--constraint`: its text, and its features once its parentheses are multiplied out.
pub const CONSTRAINT_BYTES: usize = 512;
pub const CONSTRAINT_FEATURES: usize = 32;
/// Of the names in those lists, in all of one user's live jobs and leases. Each job of an array counts.
pub const USER_LISTED_BYTES: usize = 16 << 20;

/// The least TTL and the least grace: a holder must have time to renew and to stop.
pub const MIN_TERM: Span = Span::millis(500);
/// The most for a TTL, a grace or a time limit.
pub const MAX_TERM: Span = Span::secs(365 * 86_400);
pub const DEFAULT_TTL: Span = Span::secs(30);

/// Ended leases, and their request ids, that the ledger remembers.
pub const ENDED_LEASES: Capacity = Capacity { per_user: 20_000, total: 200_000 };
/// Refused request ids that the ledger remembers.
pub const REFUSALS: Capacity = Capacity { per_user: 20_000, total: 100_000 };
/// Events from which a watch can resume.
pub const EVENTS: Capacity = Capacity { per_user: 50_000, total: 200_000 };

/// How long a job's node may be silent, or an attached job's client.
pub const DEFAULT_JOB_TTL: Span = Span::secs(60);
/// A job that is still there this long after its grace may never go, so no claim counts on its room.
pub const OVERDUE: Span = Span::secs(10);
pub const ARRAY_JOBS: usize = 10_000;
pub const DEPENDENCIES: usize = 64;
/// Each job of an array counts with all of its dependencies: in one submission, and in all that one user has queued.
pub const SUBMITTED_DEPENDENCIES: usize = 40_000;
pub const USER_DEPENDENCIES: usize = 400_000;
/// Of one job, and of one agent for all its containers.
pub const MOUNTS: usize = 64;
/// How often a job with `--on-timeout requeue` goes on after its time limit, unless it says.
pub const DEFAULT_CONTINUATIONS: u32 = 10;
pub const RETRIES: u32 = 1_000;
/// The default of a gang with `--stall`. In a run of hundreds of faults, two often come before the next checkpoint.
pub const WATCHED_GANG_RETRIES: u32 = 3;
/// A job's annotations, and the size of their keys and values together.
pub const ANNOTATIONS: usize = 16;
pub const ANNOTATION_BYTES: usize = 2 << 10;
/// No warning of a time limit comes sooner after the start, so that the job can set up its handler.
pub const EARLIEST_WARNING: Span = Span::secs(3);
/// A job's command, script and paths.
pub const PROGRAM_BYTES: usize = 256 << 10;
pub const ENVIRONMENT_BYTES: usize = 256 << 10;
/// The distinct programs and environments of all live jobs. Admins may go beyond it by the reserve.
pub const BLOB_BYTES: usize = 512 << 20;
pub const ADMIN_BLOB_BYTES: usize = 64 << 20;
/// The files of one snapshot, and their number with its links and directories.
pub const SNAPSHOT_BYTES: u64 = 128 << 20;
pub const SNAPSHOT_FILES: usize = 50_000;
/// Its archive, which is larger if the files cannot be compressed, and the most of that in one call.
pub const SNAPSHOT_ARCHIVE_BYTES: u64 = 160 << 20;
pub const SNAPSHOT_PART_BYTES: usize = 512 << 10;
/// The archives of one user and of all users, and the least that one counts as.
pub const USER_SNAPSHOT_BYTES: u64 = 2 << 30;
pub const ALL_SNAPSHOT_BYTES: u64 = 16 << 30;
pub const LEAST_SNAPSHOT_BYTES: u64 = 512 << 10;
/// How long an ended job can be requeued unless the policy says otherwise, and the most for one that has succeeded.
pub const REQUEUE_FOR: Span = Span::secs(86_400);
pub const REQUEUE_SUCCEEDED_FOR: Span = Span::secs(300);
/// The programs and environments that are kept for that. Beyond it, those that would expire first are dropped.
pub const KEPT_PROGRAM_BYTES: Capacity = Capacity { per_user: 32 << 20, total: 256 << 20 };
/// A job's latest attempts are remembered, up to so many and with up to so many nodes in all.
pub const PAST_ATTEMPTS: usize = 100;
pub const PAST_NODES: usize = 4_096;
/// A job keeps so many records of its use. Older ones are merged into those.
pub const CHARGES: usize = 128;
/// The least `--stall`.
pub const LEAST_STALL: Span = Span::secs(1);
/// A slow start and a long save may each take so many times the `--stall`.
pub const STALL_ALLOWANCE_FACTOR: u64 = 5;
/// `--stall auto` allows this long until an attempt has reported so many steps.
pub const UNLEARNED_STALL: Span = Span::secs(1_800);
pub const STALL_LEARNING_STEPS: u64 = 10;
/// From then on it allows so many times the longest pause between steps, and at least so long.
pub const STALL_PAUSE_FACTOR: u64 = 3;
pub const LEAST_LEARNED_STALL: Span = Span::secs(60);
/// The ranks of one node whose evidence of a hang is compared, and those of one hang that stay with the job.
pub const RANKS_PER_NODE: usize = 16;
pub const KEPT_EVIDENCE: usize = 64;
/// Of the frame of a stack in that evidence.
pub const FRAME_BYTES: usize = 128;
/// The failures of one job that may use no retry. Without steps, so many of them may be short attempts in a row.
pub const FREE_RESTARTS: u32 = 10_000;
pub const FREE_SHORT_RESTARTS: u32 = 20;
/// The latest hangs and crashes of one job whose nodes are remembered.
pub const BLAMED_NODES: usize = 32;
/// The latest stretches of a job's timeline that are kept. Its totals are of all.
pub const TIMELINE_STRETCHES: usize = 256;
/// Of one job or pool.
pub const SPARES: u32 = 512;
pub const SPARE_POOLS: usize = 64;
pub const REASON_BYTES: usize = 512;
/// So that a report of them all fits in a message.
pub const JOBS_PER_NODE: usize = 1_024;
/// One user's calls for logs, input and signals that may wait for one node. All users together have twice as many.
pub const ERRANDS_PER_NODE: usize = 512;
/// The most output or input in one of them, and the longest that it waits for some.
pub const ERRAND_BYTES: usize = 256 << 10;
pub const ERRAND_WAIT: Span = Span::secs(5);
/// What coordinators keep of one attempt's output on one node, of all attempts together, and for how long.
pub const OUTPUT_END_BYTES: usize = 64 << 10;
pub const OUTPUT_ENDS_BYTES: usize = 256 << 20;
pub const OUTPUT_ENDS_KEPT: Span = Span::secs(30 * 86_400);
/// An agent adds no further end to a call that has so many bytes, or so many ends.
pub const OUTPUT_CALL_BYTES: usize = 256 << 10;
pub const OUTPUT_CALL_ENDS: usize = 128;
/// One user's streams into jobs through one coordinator, and on one node. All users together have twice as many.
pub const STREAMS_PER_COORDINATOR: usize = 512;
pub const STREAMS_PER_NODE: usize = 256;
/// The most data in one frame of a stream.
pub const STREAM_FRAME_BYTES: usize = 64 << 10;

/// Jobs under one MPS daemon, which serves no more processes than this.
pub const MPS_CLIENTS: u32 = 48;
pub const MIG_SLICES: u8 = 16;
pub const MIG_PROFILES: usize = 16;
pub const GPU_RULES: usize = 256;
pub const XID_RULES: usize = 1_024;
/// Of each kind, in one report.
pub const FINDINGS: usize = 256;
/// So many attempts in a row may each be ended by sick hardware within `SHORT_ATTEMPT`, and cost no retry.
pub const FREE_FAULTS: u32 = 8;
pub const SHORT_ATTEMPT: Span = Span::secs(600);
/// A unit that falls sick again within this time has relapsed. No relapse makes a hold longer than this.
pub const RELAPSE: Span = Span::secs(86_400);
/// The most quick failures that a policy may ask for before a verdict.
pub const BLACK_HOLE_JOBS: u32 = 16;
/// Programs that are kept from some place at one time, and the nodes that one is kept from.
pub const EXCLUDED_PROGRAMS: usize = 256;
pub const EXCLUDED_NODES: usize = 16;

pub const LABELS_PER_NODE: usize = 8;
/// Of a label's key, and of its value.
pub const LABEL_BYTES: usize = 63;

pub const CREDENTIALS: usize = 100_000;
/// The longest for one that expires at all, and for one from a login.
pub const TOKEN_LIFE: Span = Span::secs(3_650 * 86_400);
pub const LOGIN_LIFE: Span = Span::secs(365 * 86_400);
/// An expired token is remembered for this long.
pub const EXPIRED_TOKENS: Span = Span::secs(86_400);
/// The tokens that expire which one user may have, revoked ones too, before a login is refused.
pub const LOGINS: usize = 100;
/// How long a dashboard link signs in, and how long the browser then stays signed in.
pub const SIGN_IN_CODE_LIFE: Span = Span::secs(600);
pub const SESSION_LIFE: Span = Span::secs(30 * 86_400);
/// One user's sign-in codes, and as many sessions. A further one replaces their oldest.
pub const SIGN_INS_PER_USER: usize = 16;
/// One user's calls in a second, and watchers, unless the policy says otherwise.
pub const CALLS: u32 = 2_000;
pub const WATCHERS: u32 = 10_000;
/// What one user may have in the ledger, unless the policy says otherwise. See [`super::Allowance`].
pub const QUEUED: u32 = 100_000;
pub const CLIENT_LEASES: u32 = 10_000;
pub const DISTINCT_REQUESTS: u32 = 4_096;
pub const SUBMITTED_MIB: u32 = 128;
/// The most that a policy may set for any of those.
pub const ALLOWANCE: u32 = 10_000_000;
pub const WEBHOOKS: usize = 16;
pub const CHATS: usize = 256;
/// Of one job.
pub const RECIPIENTS: usize = 4;
/// The messages of one user, unless the config says otherwise, and how many of them may go without a pause.
pub const NOTIFICATIONS_PER_HOUR: u32 = 60;
pub const NOTIFICATION_BURST: u32 = 10;
/// Of one user. Later ones are only counted.
pub const WAITING_NOTIFICATIONS: usize = 1_000;
/// For so long a notification is tried again.
pub const NOTIFICATION_LIFE: Span = Span::secs(3 * 86_400);
/// The failed members that the message about an array names.
pub const NAMED_FAILURES: usize = 20;
/// How much of each user's history is kept unless the policy says otherwise, and the most that it may ask for.
pub const HISTORY_KEPT: Span = Span::secs(90 * 86_400);
pub const HISTORY_JOBS: u32 = 1_000_000;
pub const AUDIT_KEPT: Span = Span::secs(365 * 86_400);
pub const AUDIT_ENTRIES: u32 = 1_000_000;
pub const MOST_KEPT: Span = Span::secs(3_650 * 86_400);
pub const MOST_HISTORY_JOBS: u32 = 100_000_000;
/// All users together keep at most this many times what one may.
pub const FULL_HISTORIES: u64 = 4;
/// A job or an audit entry counts once for each so many bytes that it has begun.
pub const HISTORY_ROW_BYTES: usize = 2 << 10;
/// The rows of use that each user keeps, and as many of brief use. A greater `max_jobs` raises it.
pub const USAGE_ROWS: u32 = 1_000_000;
/// The rows of one bill, which has no pages.
pub const BILL_BYTES: usize = 3 << 20;
/// Logs of attempts that are over, which a node keeps and can tell a restored cluster of.
pub const KEPT_ATTEMPTS: usize = 20_000;
/// After the wait of a restore, how long an agent that is in touch may take to clear its node.
pub const RECOVERY_PATIENCE: Span = Span::secs(60);
/// The leaders' epochs that a ledger remembers. A receipt from an earlier one proves nothing.
pub const EPOCHS: usize = 256;
/// Learners included.
pub const COORDINATORS: usize = 7;
/// Those that have not expired.
pub const INVITATIONS: usize = 1_000;
pub const INVITATION_LIFE: Span = Span::secs(7 * 86_400);
/// The public keys to which one backup is encrypted.
pub const BACKUP_RECIPIENTS: usize = 32;
/// How long a rotation may wait for clients to learn of the new CA.
pub const ROTATION_WAIT: Span = Span::secs(90 * 86_400);
/// The certificates of the old and the new CA, in PEM. Clients get them in one HTTP header.
pub const TRUSTED_CA_BYTES: usize = 8 << 10;
pub const POLICY_USERS: usize = 4_096;
pub const QUEUES: usize = 4_096;
pub const QUEUE_DEPTH: usize = 8;
pub const CLASSES: usize = 64;
pub const WINDOWS: usize = 32;
pub const RESERVATIONS: usize = 256;
/// Names in one list of members, users or nodes.
pub const POLICY_LIST: usize = 16_384;
/// The Unix groups that a policy names, and their members in all.
pub const GROUPS: usize = 1_024;
pub const GROUP_MEMBERS: usize = 32_768;
pub const MODELS_PER_QUOTA: usize = 16;
pub const QUOTA_GPUS: u32 = 10_000_000;
pub const WEIGHT: u32 = 1_000_000;
pub const BUDGET_HOURS: u32 = 1_000_000_000;
/// As a message, with room for what is sent around it.
pub const POLICY_BYTES: usize = 1_000 << 10;
pub const GATHER_DEPTH: u32 = 64;
/// The run times that are remembered for each user.
pub const PAST_RUNS: usize = 64;
/// Beyond this many users with run times, the one whose last job ended first is forgotten.
pub const PAST_RUN_USERS: usize = 4_096;

pub const MESSAGE_BYTES: usize = 1 << 20;
/// The same as JSON, in the HTTP API.
pub const JSON_BYTES: usize = 4 << 20;
pub const REQUESTS_PER_CALL: usize = 256;
/// Bundles of one stream that are answered at a time. The next is read when one of them has its answers.
pub const OPEN_BUNDLES: usize = 64;
pub const NODES_PER_IMPORT: usize = 512;
pub const GPUS_PER_IMPORT: usize = 2_048;
pub const PAGE_ITEMS: usize = 1_000;
/// A page ends early once it passes this size, to stay under gRPC's usual 4 MiB.
pub const PAGE_BYTES: usize = 1 << 20;
/// One user's requests that may wait for the leader's answer before it turns more away, and as many
/// other changes. All users together have twice as many.
pub const BACKLOG: usize = 4_096;
pub const RENEWAL_BACKLOG: usize = 32_768;
/// A caller that is turned away is told to wait no longer than this.
pub const RETRY_AFTER: Span = Span::secs(4);
/// Of one user to one coordinator: more than their watchers can need.
pub const CONNECTIONS: usize = 16_384;
pub const LONG_POLL: Span = Span::secs(60);

pub const FILE_BYTES: u64 = 64 << 20;

/// The jobs of a trace that is replayed, and the time from its start to its last submission.
pub const SIM_JOBS: usize = 1_000_000;
pub const SIM_SPAN: Span = Span::secs(3_650 * 86_400);
/// The checkpoints of one replay, each of which is a batch.
pub const SIM_CHECKPOINTS: u64 = 100_000_000;
/// A replay is given up once no job has ended or saved its work for this long.
pub const SIM_PATIENCE: Span = Span::secs(100 * 86_400);
/// Of `sim goodput`: the seeds, and the faults of the whole fleet in one run.
pub const SIM_SEEDS: u32 = 100;
pub const SIM_FAULTS: u64 = 100_000;
/// The policy files that one replay compares.
pub const SIM_POLICIES: usize = 6;
/// How many times the fleet's GPUs a packing run may be made to ask for.
pub const SIM_INFLATE: u32 = 10;
