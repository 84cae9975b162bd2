//! Who is preempted, and when: classes, reserves, checkpoints and stability.

use super::tells;
use crate::case::Case;

#[test]
fn of_equal_victims_the_one_that_has_just_checkpointed_goes() {
    // The older saves its work at 300, and the newer at 400.
    tells(
        Case::new(1, "old,0,1000,2 new,100,1000,2 high,310,10,2,,,5"),
        "old 0-340 preempted, old 350-1050, new 100-1100, high 340-350",
    );
    tells(
        Case::new(1, "old,0,1000,2 new,100,1000,2 high,410,10,2,,,5"),
        "old 0-1000, new 100-440 preempted, new 450-1150, high 440-450",
    );
}

#[test]
fn a_checkpoint_is_found_in_a_large_fleet() {
    let others: String = (1..100).map(|n| format!("j{n},{},1000,4 ", 100 + n)).collect();
    let story = Case::new(100, &format!("saved,0,1000,4 {others} high,305,10,4,,,5")).story(None);
    assert!(story.starts_with("saved 0-335 preempted") && story.matches("preempted").count() == 1, "{story}");
}

#[test]
fn a_gang_counts_whole_and_the_weakest_go_before_the_cheapest() {
    let rows = "gang,0,200,4,2 single,0,200,4 high,100,10,4,,,5";
    tells(Case::new(3, rows), "gang 0-200, single 0-130 preempted, single 140-340, high 130-140");
    let rows = "weak,0,200,2 fresh,99,200,2,,,1 high,100,10,2,,,5";
    tells(Case::new(1, rows), "weak 0-130 preempted, weak 140-340, fresh 99-299, high 130-140");
}

#[test]
fn nobody_is_preempted_within_the_minimum_run_time_or_past_the_cap() {
    let rows = "low,0,1000,4 h1,10,10,4,,,5 h2,500,10,4,,,5";
    tells(
        Case::new(1, rows).under("min_run = '100s'"),
        "low 0-130 preempted, low 140-530 preempted, low 540-1240, h1 130-140, h2 530-540",
    );
    tells(
        Case::new(1, rows).under("max_preemptions = 1"),
        "low 0-40 preempted, low 50-1050, h1 40-50, h2 1050-1060",
    );
}

const RESERVE: &str = "min_run = '1h'\n[classes.inference]\nreserve = 2\n";

#[test]
fn inference_takes_its_reserve_back_within_the_borrowers_grace() {
    let rows = "t1,0,200,2,,,,,,training t2,0,200,2,,,,,,training burst,10,50,2,,,,,,inference more,10,10,2,,,,,,inference";
    tells(
        Case::new(1, rows).under(RESERVE),
        "t1 0-200, t2 0-40 preempted, t2 100-300, burst 40-90, more 90-100",
    );
}

#[test]
fn a_reserve_is_lent_only_to_work_that_gives_it_back_in_time() {
    let rows = "t1,0,100,2 t2,0,100,2 spare,0,100,2,,,,,,best-effort burst,10,10,2,,,,,,inference";
    tells(
        Case::new(1, rows).under(&format!("{RESERVE}lend_grace = '10s'")),
        "t1 0-100, t2 100-200, spare 0-20 preempted, spare 30-130, burst 20-30",
    );
    tells(
        Case::new(1, rows).under(&format!("{RESERVE}lend = false")),
        "t1 0-100, t2 100-200, spare 200-300, burst 10-20",
    );
}

#[test]
fn classes_order_work_and_one_that_is_not_preemptible_stays() {
    let rows = "spare,0,100,4,,,100,,,best-effort train,5,100,4 shell,20,10,4,,,,,,interactive";
    tells(
        Case::new(1, rows),
        "spare 0-15 preempted, spare 160-260, train 15-50 preempted, train 60-160, shell 50-60",
    );
    let rows = "serve,0,100,4,,,,,,pinned high,10,10,4,,,100";
    tells(Case::new(1, rows).under("[classes.pinned]\npreemptible = false"), "serve 0-100, high 100-110");
}
